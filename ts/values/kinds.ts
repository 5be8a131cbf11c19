// The classes whose instances are values. An instance of a subclass is not one, as it would arrive without its class.
import { FastBuffer } from '../common/buffers'

/** In the order of their tags. */
export const BINARY_KINDS = [
  'Buffer',
  'Uint8Array',
  'Uint8ClampedArray',
  'DataView',
  'Int8Array',
  'Int16Array',
  'Uint16Array',
  'Int32Array',
  'Uint32Array',
  'Float32Array',
  'Float64Array',
  'BigInt64Array',
  'BigUint64Array',
  'Float16Array',
  'ArrayBuffer',
]
const KIND_NAMES = [...BINARY_KINDS, 'Object', 'Array', 'Date', 'Map', 'Set']

/** A place in `KIND_NAMES`. Every lower number than `ArrayBuffer` is a kind of view. */
export enum Kind {
  Buffer = 0,
  ArrayBuffer = 14,
  Object,
  Array,
  Date,
  Map,
  Set,
}

export interface ViewClass {
  new (memory: ArrayBufferLike, offset: number, length: number): ArrayBufferView
  BYTES_PER_ELEMENT?: number
}

/** By kind. Older versions of Node have no Float16Array. */
export const VIEW_CLASSES = BINARY_KINDS.slice(0, Kind.ArrayBuffer).map(
  (name) => (name === 'Buffer' ? FastBuffer : Reflect.get(globalThis, name)) as ViewClass | undefined,
)

const kindByPrototype = new WeakMap<object, Kind>([[Buffer.prototype, Kind.Buffer]])

/** It goes by the class's name and source, because another realm, as under Jest, has built-in classes of its own. */
export function kindOf(prototype: object): Kind | undefined {
  const known = kindByPrototype.get(prototype)
  if (known !== undefined) return known
  const Class: unknown = prototype.constructor
  if (typeof Class !== 'function' || Class.prototype !== prototype) return undefined
  const kind = KIND_NAMES.indexOf(Class.name)
  if (kind < 0 || !/\[native code\]\s*\}$/.test(Function.prototype.toString.call(Class))) return undefined
  kindByPrototype.set(prototype, kind)
  return kind
}

const NO_BYTES = new Uint8Array(0)

/** Its length is fixed, even if the view's follows a resizable buffer. */
export function bytesOf({ buffer, byteOffset, byteLength }: ArrayBufferView): Uint8Array {
  return byteLength === 0 ? NO_BYTES : new Uint8Array(buffer, byteOffset, byteLength)
}
