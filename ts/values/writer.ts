// Writes a value's items into memory that is used again for the next value. Large arrays stay where they are.
import { Body } from '../channels/body'
import { MAX_PAYLOAD_BYTES } from '../channels/wire'
import { FastBuffer } from '../common/buffers'
import { Format, Tag } from './format'
import { bytesOf } from './kinds'
import { type Loan, takeLoan } from './lend'
import { Refusal } from './refusal'

const FIRST_CAPACITY = 16 << 10
const LARGEST_KEPT_CAPACITY = 8 << 20
const KEPT_VIEWS = 512
const LONGEST_NUMBER = 9
const NUMBERS_IN_A_CLAIM = 1024
/** Copying a smaller array costs less than keeping track of it. */
const SMALL_BYTES = 2048
/** Asking Node to copy a string costs as much as copying so many characters here. */
const LONGEST_LOOPED_STRING = 28
/** V8 answers this without looking at a string that it holds as Latin-1. */
const BEYOND_LATIN_1 = /[^\0-\xff]/

/** An array that is left where it is, and belongs at a place among the written bytes. */
interface Splice {
  readonly at: number
  readonly bytes: Uint8Array
  readonly isLent: boolean
}

/** A few bytes that are written again and again, kept as words. */
export interface Snippet {
  readonly words: Int32Array
  readonly length: number
}

export class Writer {
  #memory = new ArrayBuffer(FIRST_CAPACITY)
  #bytes = new FastBuffer(this.#memory, 0, FIRST_CAPACITY)
  #view = new DataView(this.#memory)
  /** Making a view costs a tenth as much as sending a small value. */
  readonly #viewByLength = new Array<Buffer | undefined>(KEPT_VIEWS).fill(undefined)
  #capacity = FIRST_CAPACITY
  #at = 0
  #splices: Splice[] | undefined
  #splicedBytes = 0
  #loans: Loan[] | undefined
  /** It may still be borrowing the memory. */
  #lastBody: Body | undefined

  /** Begins a value after `headroom` bytes, which the caller must fill. That is a multiple of 8. */
  begin(headroom: number): void {
    this.#lastBody?.copyBorrowed()
    this.#at = this.#splicedBytes = 0
    this.#claim(headroom)
    this.tagAndByte(Format.Mark, Format.Version)
  }

  /** Returns where the bytes go. The memory may be another from then on. */
  #claim(length: number): number {
    const at = this.#at
    if (at + length > this.#capacity) this.#grow(at + length)
    this.#at = at + length
    return at
  }

  #grow(needed: number): void {
    this.#checkSize(needed)
    const written = this.#written()
    this.#allocate(Math.max(needed + FIRST_CAPACITY, Math.min(2 * this.#capacity, MAX_PAYLOAD_BYTES)))
    this.#bytes.set(written)
  }

  #allocate(capacity: number): void {
    this.#memory = new ArrayBuffer(capacity)
    this.#bytes = new FastBuffer(this.#memory, 0, capacity)
    this.#view = new DataView(this.#memory)
    this.#viewByLength.fill(undefined)
    this.#capacity = capacity
  }

  #checkSize(written: number): void {
    // The headroom has less than 64 KiB.
    if (written + this.#splicedBytes > MAX_PAYLOAD_BYTES + 2 ** 16)
      throw new Refusal('takes the value past 2 GiB', true)
  }

  get position(): number {
    return this.#at
  }

  snippetFrom(start: number): Snippet {
    const length = this.#at - start
    const words = new Int32Array((length + 3) >> 2)
    new Uint8Array(words.buffer).set(this.#bytes.subarray(start, this.#at))
    return { words, length }
  }

  repeat({ words, length }: Snippet): void {
    const at = this.#claim(length + 3)
    const view = this.#view
    for (let index = 0; index < words.length; index++) view.setInt32(at + 4 * index, words[index], true)
    this.#at = at + length
  }

  tag(tag: number): void {
    const at = this.#claim(1)
    this.#bytes[at] = tag
  }

  tagAndByte(tag: number, byte: number): void {
    const at = this.#claim(2)
    this.#view.setUint16(at, tag | (byte << 8), true)
  }

  /** The word may be signed or unsigned. */
  tagAndWord(tag: number, word: number): void {
    const at = this.#claim(5)
    this.#bytes[at] = tag
    this.#view.setInt32(at + 1, word, true)
  }

  number(number: number): void {
    const at = this.#claim(LONGEST_NUMBER)
    this.#at = writeNumber(this.#view, at, number)
  }

  /** Writes the numbers that an array starts with, and returns how many. This loop is spared the cost of all other kinds of item. */
  leadingNumbers(array: unknown[], length: number): number {
    let index = 0
    while (index < length) {
      const end = Math.min(length, index + NUMBERS_IN_A_CLAIM)
      let at = this.#claim(LONGEST_NUMBER * (end - index))
      const view = this.#view
      for (; index < end; index++) {
        const item = array[index]
        if (typeof item !== 'number') break
        at = writeNumber(view, at, item)
      }
      this.#at = at
      if (index < end) break
    }
    return index
  }

  bigint(integer: bigint): void {
    const isSigned = integer < 0n
    const wrap = isSigned ? BigInt.asIntN : BigInt.asUintN
    const isWide = wrap(64, integer) !== integer
    if (isWide && wrap(128, integer) !== integer) throw new Refusal('is a bigint of more than 128 bits')
    const at = this.#claim(isWide ? 17 : 9)
    this.#bytes[at] = (isWide ? Tag.Int128 : Tag.Int64) + (isSigned ? 0 : 1)
    this.#view.setBigUint64(at + 1, integer, true)
    if (isWide) this.#view.setBigUint64(at + 9, integer >> 64n, true)
  }

  date(milliseconds: number): void {
    const at = this.#claim(13)
    this.#bytes[at] = Tag.Date
    this.#view.setFloat64(at + 1, milliseconds, true)
    this.#view.setInt32(at + 9, 0)
  }

  /** A string is written as V8 holds it, since turning it into UTF-8 and back costs ten times as much as copying it. */
  string(text: string): void {
    const { length } = text
    if (length > LONGEST_LOOPED_STRING) {
      this.#longString(text)
      return
    }
    const at = this.#claim(1 + length)
    const bytes = this.#bytes
    bytes[at] = Tag.ShortLatin1 + length
    for (let index = 0; index < length; index++) {
      const code = text.charCodeAt(index)
      if (code > 0xff) {
        this.#at = at
        this.#shortWideString(text)
        return
      }
      bytes[at + 1 + index] = code
    }
  }

  #shortWideString(text: string): void {
    this.tagAndWord(Tag.Utf16, 2 * text.length)
    const at = this.#claim(2 * text.length)
    const view = this.#view
    for (let index = 0; index < text.length; index++) view.setUint16(at + 2 * index, text.charCodeAt(index), true)
  }

  #longString(text: string): void {
    const isWide = BEYOND_LATIN_1.test(text)
    const length = isWide ? 2 * text.length : text.length
    if (!isWide && length < Format.RangeSize) this.tag(Tag.ShortLatin1 + length)
    else this.tagAndWord(isWide ? Tag.Utf16 : Tag.Latin1, length)
    const at = this.#claim(length)
    this.#bytes.write(text, at, length, isWide ? 'utf16le' : 'latin1')
  }

  binary(kind: number, view: ArrayBufferView): void {
    const loan = takeLoan(view)
    if (loan) this.#keepLoan(loan)
    const bytes = loan?.bytes ?? (view instanceof Uint8Array && view.length <= SMALL_BYTES ? view : bytesOf(view))
    const { length } = bytes
    this.tagAndWord(Tag.Binary + kind, length)
    // Padding must not carry what an earlier value left here.
    while (((this.#at + this.#splicedBytes) & 7) !== 0) this.tag(0)
    if (length > SMALL_BYTES) {
      this.#splices ??= []
      this.#splices.push({ at: this.#at, bytes, isLent: loan !== undefined })
      this.#splicedBytes += length
      this.#checkSize(this.#at)
    } else if (length > 0) {
      const at = this.#claim(length)
      this.#bytes.set(bytes, at)
    }
  }

  #keepLoan(loan: Loan): void {
    this.#loans ??= []
    this.#loans.push(loan)
  }

  /** The body borrows the memory. If it still does when the next value begins, it is made to copy its bytes. */
  finish(): Body {
    const body = this.#splices || this.#loans ? this.#splicedBody() : Body.borrowing([this.#written()])
    this.#lastBody = body
    this.#forgetValue()
    return body
  }

  #written(): Buffer {
    const length = this.#at
    if (length >= KEPT_VIEWS) return new FastBuffer(this.#memory, 0, length)
    this.#viewByLength[length] ??= new FastBuffer(this.#memory, 0, length)
    return this.#viewByLength[length]
  }

  #splicedBody(): Body {
    const [parts, borrowed, lent]: [Uint8Array[], number[], Uint8Array[]] = [[], [], []]
    let from = 0
    const addWritten = (to: number) => {
      if (to > from) borrowed.push(parts.push(new FastBuffer(this.#memory, from, to - from)) - 1)
      from = to
    }
    for (const { at, bytes, isLent } of this.#splices ?? []) {
      addWritten(at)
      if (isLent) lent.push(bytes)
      else borrowed.push(parts.length)
      parts.push(bytes)
    }
    addWritten(this.#at)
    const loans = this.#loans
    const body = new Body(parts, borrowed, lent, loans && (() => release(loans)))
    if (body.length === this.#at + this.#splicedBytes) return body
    throw new Refusal('has an array that was detached or resized while the value was being read')
  }

  /** For a value that has been refused. */
  abandon(): void {
    release(this.#loans ?? [])
    this.#forgetValue()
  }

  #forgetValue(): void {
    this.#splices = this.#loans = undefined
    if (this.#capacity > LARGEST_KEPT_CAPACITY) this.#allocate(FIRST_CAPACITY)
  }
}

/** Returns where the number ends. */
function writeNumber(view: DataView, at: number, number: number): number {
  const isInt32 = (number | 0) === number && !Object.is(number, -0)
  if (isInt32 && number >>> 0 < Format.RangeSize) {
    view.setUint8(at, Tag.SmallInteger + number)
    return at + 1
  }
  if (isInt32 || (number > 0 && number >>> 0 === number)) {
    view.setUint8(at, isInt32 ? Tag.Int32 : Tag.Uint32)
    view.setInt32(at + 1, number, true)
    return at + 5
  }
  const isWhole = number !== 0 && Math.trunc(number) === number && Math.abs(number) <= 2 ** 53
  view.setUint8(at, isWhole ? Tag.WholeFloat64 : Tag.Float64)
  view.setFloat64(at + 1, number, true)
  return at + 9
}

function release(loans: Loan[]): void {
  for (const { onRelease } of loans) queueMicrotask(onRelease)
}
