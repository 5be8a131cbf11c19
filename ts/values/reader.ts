// Reads the numbers, strings and arrays of bytes in a value, and never past the value's end.
import { isUtf8 } from 'node:buffer'
import { copyOf } from '../common/buffers'
import { Format, Tag } from './format'
import { BINARY_KINDS, Kind, VIEW_CLASSES } from './kinds'
import { checkName, nameOf } from './names'
import { Refusal } from './refusal'

/** A string that is cut from a window keeps that window alive, so windows are small. */
const WINDOW_BYTES = 512
const LONGEST_CUT_STRING = WINDOW_BYTES / 2
/** With so few bytes left, a window is not likely to serve another string. */
const FEW_BYTES = 32
const LONGEST_SPELLED_STRING = 12
const LATEST_DATE = 8.64e15

/** Making a DataView of each value would cost more than copying its numbers here. */
const NUMBER_BYTES = new Uint8Array(8)
const FLOAT = new Float64Array(NUMBER_BYTES.buffer)

export class Reader {
  readonly #bytes: Buffer
  readonly #start: number
  readonly #end: number
  #at: number
  /** Some of the bytes as Latin-1. Cutting a short string from it is five times faster than asking Node for the string. */
  #window = ''
  #windowStart = 0

  constructor(bytes: Buffer, start: number, end: number) {
    this.#bytes = bytes
    this.#start = this.#at = start
    this.#end = end
  }

  get bytesLeft(): number {
    return this.#end - this.#at
  }

  get isAtNameReference(): boolean {
    const tag = this.#bytes[this.#at]
    return (tag >= Tag.LowName && tag < Tag.ShortArray) || tag === Tag.HighName
  }

  /** Returns where the bytes start. */
  #take(length: number): number {
    const at = this.#at
    if (length > this.#end - at) throw cutShort()
    this.#at = at + length
    return at
  }

  byte(): number {
    return this.#bytes[this.#take(1)]
  }

  int32(): number {
    const at = this.#take(4)
    const bytes = this.#bytes
    return bytes[at] | (bytes[at + 1] << 8) | (bytes[at + 2] << 16) | (bytes[at + 3] << 24)
  }

  uint32(): number {
    return this.int32() >>> 0
  }

  float(): number {
    const at = this.#take(8)
    const bytes = this.#bytes
    for (let index = 0; index < 8; index++) NUMBER_BYTES[index] = bytes[at + index]
    return FLOAT[0]
  }

  get isAtNumber(): boolean {
    const tag = this.#bytes[this.#at]
    return tag < Tag.ShortLatin1 || tag === Tag.Int32 || isFloat(tag)
  }

  /** Fills an array for as long as numbers come, and returns how many have. V8 boxes no number in an array that only this fills. */
  leadingNumbers(array: unknown[]): number {
    const view = new DataView(this.#bytes.buffer, this.#bytes.byteOffset, this.#end)
    let at = this.#at
    let index = 0
    for (; index < array.length && at < this.#end; index++) {
      const tag = view.getUint8(at)
      if (tag < Tag.ShortLatin1) array[index] = tag
      else if (tag === Tag.Int32 && at + 5 <= this.#end) array[index] = view.getInt32(at + 1, true)
      else if (isFloat(tag) && at + 9 <= this.#end) array[index] = view.getFloat64(at + 1, true)
      else break
      at += tag < Tag.ShortLatin1 ? 1 : tag === Tag.Int32 ? 5 : 9
    }
    this.#at = at
    return index
  }

  bigint(tag: Tag): bigint {
    const low = tag >= Tag.Int128 ? this.#bytes.readBigUInt64LE(this.#take(8)) : undefined
    const at = this.#take(8)
    const isSigned = tag === Tag.Int64 || tag === Tag.Int128
    const high = isSigned ? this.#bytes.readBigInt64LE(at) : this.#bytes.readBigUInt64LE(at)
    return low === undefined ? high : (high << 64n) | low
  }

  /** A Date has no room for the nanoseconds. */
  date(): Date {
    const milliseconds = this.float()
    const isValid = Number.isInteger(milliseconds) && Math.abs(milliseconds) <= LATEST_DATE && this.uint32() < 1e6
    if (isValid) return new Date(milliseconds)
    throw new Refusal('is an invalid Date')
  }

  latin1(length: number): string {
    const at = this.#take(length)
    if (length > LONGEST_CUT_STRING) return this.#bytes.toString('latin1', at, at + length)
    if (at + length > this.#windowStart + this.#window.length) {
      if (length <= LONGEST_SPELLED_STRING && this.bytesLeft < FEW_BYTES) return spell(this.#bytes, at, length)
      this.#window = this.#bytes.toString('latin1', at, Math.min(at + WINDOW_BYTES, this.#end))
      this.#windowStart = at
    }
    return this.#window.substring(at - this.#windowStart, at - this.#windowStart + length)
  }

  /** For the three tags of strings that a length follows. */
  string(tag: Tag, longest = Infinity): string {
    const length = this.uint32()
    if (length > longest) throw new Refusal('has a name that is too long')
    if (tag === Tag.Latin1) return this.latin1(length)
    const at = this.#take(length)
    if (tag === Tag.Utf16 && length <= 2 * LONGEST_SPELLED_STRING && length % 2 === 0)
      return spellWide(this.#bytes, at, length / 2)
    const text = this.#bytes.toString(tag === Tag.Utf16 ? 'utf16le' : 'utf8', at, at + length)
    const isWhole =
      tag === Tag.Utf16 ? length % 2 === 0 : !text.includes('\ufffd') || isUtf8(this.#bytes.subarray(at, at + length))
    if (isWhole) return text
    throw new Refusal('is a string that is not in the encoding that it claims')
  }

  name(): string {
    const tag = this.byte()
    const length = tag - Tag.ShortLatin1
    if (length >>> 0 < Format.RangeSize) return nameOf(this.#bytes, this.#take(length), length)
    if (tag >= Tag.Latin1 && tag <= Tag.Utf8) return checkName(this.string(tag, Format.LongestNameBytes))
    throw new Refusal('has a name that is no string')
  }

  /** A view shares the value's bytes, if they are aligned for its elements. */
  binary(kind: Kind): ArrayBufferView | ArrayBufferLike {
    const length = this.uint32()
    this.#take((this.#start - this.#at) & 7)
    const { buffer, byteOffset } = this.#bytes
    const offset = byteOffset + this.#take(length)
    if (kind === Kind.ArrayBuffer) return copyOf(new Uint8Array(buffer, offset, length)).buffer
    const View = VIEW_CLASSES[kind]
    if (!View) throw new Refusal(`is a ${BINARY_KINDS[kind] ?? 'kind of array'} that this runtime cannot make`)
    const elementBytes = View.BYTES_PER_ELEMENT ?? 1
    if (length % elementBytes !== 0) throw new Refusal('is an array that ends inside an element')
    if (offset % elementBytes === 0) return new View(buffer, offset, length / elementBytes)
    return new View(copyOf(new Uint8Array(buffer, offset, length)).buffer, 0, length / elementBytes)
  }
}

/** By length. */
const CODES = Array.from({ length: LONGEST_SPELLED_STRING + 1 }, (_, length) => new Array<number>(length).fill(0))

function spell(bytes: Buffer, start: number, length: number): string {
  const codes = CODES[length]
  for (let index = 0; index < length; index++) codes[index] = bytes[start + index]
  return String.fromCharCode.apply(undefined, codes)
}

function spellWide(bytes: Buffer, start: number, length: number): string {
  const codes = CODES[length]
  for (let index = 0; index < length; index++)
    codes[index] = bytes[start + 2 * index] | (bytes[start + 2 * index + 1] << 8)
  return String.fromCharCode.apply(undefined, codes)
}

function isFloat(tag: Tag): boolean {
  return tag === Tag.Float64 || tag === Tag.WholeFloat64
}

export function cutShort(): Refusal {
  return new Refusal('is cut short')
}
