// A value as one message, for users of topics and plain connections.
import { FastBuffer } from '../common/buffers'
import { viewOf } from '../common/checks'
import { typeError } from '../common/errors'
import { Decoder } from './decode'
import { encodeInto } from './encode'

const NO_BYTES = Buffer.alloc(0)

/**
 * Returns a value as one self-contained message, for `send` or `publish`. The message may be stored: it carries a format version, and
 * later releases read it.
 *
 * A value is undefined, null, a boolean, number, bigint (128 bits), string, Date, array, plain object, Map, Set, ArrayBuffer, typed
 * array or Buffer. Anything else is a TypeError that names its path.
 *
 * @example
 * await publisher.publish('frames', encode({ step, pixels }))
 */
export function encode(value: unknown): Buffer {
  return encodeInto(Buffer.allocUnsafeSlow, value, 'value')
}

/**
 * Returns the value that `encode` made `data` from. Typed arrays in the result are views of `data` where it is aligned, and copies
 * otherwise. Bad bytes are a TypeError. `T` is not checked.
 */
export function decode<T = unknown>(data: Uint8Array): T {
  return new Decoder(data instanceof Buffer ? data : bufferOf(viewOf('data', data))).decode('value', typeError) as T
}

function bufferOf({ buffer, byteOffset, length }: Uint8Array): Buffer {
  return length === 0 ? NO_BYTES : new FastBuffer(buffer, byteOffset, length)
}
