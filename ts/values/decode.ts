import { decode, decodeTimestampExtension, type ExtensionCodecType } from '@msgpack/msgpack'
import { expect, padded, readU32 } from '../channels/wire'
import { WeftError } from '../common/errors'
import { MARKED_STRING, scan } from './scan'
import { ATTACHMENT_BYTES, CONSTANTS, Extension, HEAD_BYTES, viewOfType } from './wire'

/** Reads the value that fills `frame` from `offset`, a multiple of 8. Its typed arrays are views of the frame. */
export function decodeValue(frame: Buffer, offset = 0): unknown {
  const [packedLength, type] = [readU32(frame, offset), readU32(frame, offset + 4)]
  const start = offset + HEAD_BYTES
  if (type !== 0) return viewOfType(type, frame, start, frame.length - start)
  try {
    expect(start + packedLength <= frame.length, 'it is cut short')
    const packed = frame.subarray(start, start + packedLength)
    scan(packed)
    return decode(packed, { useBigInt64: true, extensionCodec: new Extensions(frame, padded(start + packedLength)) })
  } catch (cause) {
    throw new WeftError(`a value cannot be read: ${(cause as Error).message}`, { code: 'ERR_PROTOCOL' })
  }
}

class Extensions implements ExtensionCodecType<undefined> {
  readonly #frame: Buffer
  readonly #attachmentsStart: number
  #attachedBytes = 0

  constructor(frame: Buffer, attachmentsStart: number) {
    this.#frame = frame
    this.#attachmentsStart = attachmentsStart
  }

  tryToEncode(): null {
    return null
  }

  /** `data` is cut from the frame, so it is a Buffer too. */
  decode(data: Buffer, type: number): unknown {
    if (type === Extension.Attachment && data.length === ATTACHMENT_BYTES) return this.#attachment(data)
    if (type === Extension.Constant && data.length === 1 && data[0] < CONSTANTS.length) return CONSTANTS[data[0]]
    if (type === MARKED_STRING) return `\ufeff${data.subarray(2)}`
    expect(type === Extension.Timestamp, 'it has an unknown extension')
    return decodeTimestampExtension(data)
  }

  #attachment(reference: Buffer): ArrayBufferView {
    const [offset, length] = [reference.readUInt32LE(1), reference.readUInt32LE(5)]
    expect(offset % 8 === 0 && offset >= this.#attachedBytes, 'an array is out of place')
    expect(this.#attachmentsStart + offset + length <= this.#frame.length, 'an array is cut short')
    this.#attachedBytes = offset + length
    return viewOfType(reference[0], this.#frame, this.#attachmentsStart + offset, length)
  }
}
