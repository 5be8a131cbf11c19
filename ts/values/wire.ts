// How a value is laid out. `docs/patterns-protocol.md` specifies it.

import { expect } from '../channels/wire'
import { FastBuffer } from '../common/buffers'

export const HEAD_BYTES = 8
export const MAX_DEPTH = 64
export const MAX_ITEMS = 2 ** 22

export enum Extension {
  Timestamp = -1,
  /** Its byte is an index into `CONSTANTS`. */
  Constant = 0,
  Attachment = 1,
}

export const CONSTANTS = [undefined, -0] as const
export const ATTACHMENT_BYTES = 9

const VIEW_NAMES = [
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
]
const BUFFER = 1

interface ViewClass {
  new (memory: ArrayBufferLike, offset: number, length: number): ArrayBufferView
  BYTES_PER_ELEMENT?: number
}

/** Older versions of Node have no Float16Array. */
const VIEW_CLASSES = VIEW_NAMES.map((name) => Reflect.get(globalThis, name) as ViewClass | undefined)

const NO_BYTES = new Uint8Array(0)

/** Its length is fixed, even if the view's follows a resizable buffer. */
export function bytesOf({ buffer, byteOffset, byteLength }: ArrayBufferView): Uint8Array {
  return byteLength === 0 ? NO_BYTES : new Uint8Array(buffer, byteOffset, byteLength)
}

/** 0 for a kind of view that the wire does not know. */
export function typeOfView(view: ArrayBufferView): number {
  return view instanceof Buffer ? BUFFER : VIEW_NAMES.indexOf((view as Uint8Array)[Symbol.toStringTag]) + 1
}

/** A view of part of `bytes`, which start at a multiple of 8. */
export function viewOfType(type: number, bytes: Buffer, offset: number, length: number): ArrayBufferView {
  if (type === BUFFER) return new FastBuffer(bytes.buffer, bytes.byteOffset + offset, length)
  const View = VIEW_CLASSES[type - 1]
  expect(View, `it has a ${VIEW_NAMES[type - 1] ?? 'kind of array'} that this end cannot make`)
  const elements = length / (View.BYTES_PER_ELEMENT ?? 1)
  expect(Number.isInteger(elements), 'an array ends inside an element')
  return new View(bytes.buffer, bytes.byteOffset + offset, elements)
}
