// Messages that have been cut from a delivery and passed over: they had another tag, or did not fit.
//
// A window holds half a million empty messages, and an object for each would take thirty times the window from the
// heap. So they are copied into one log outside it, in order, and chained by tag through a hash table.
import { randomInt } from 'node:crypto'
import { copyOf } from '../common/buffers'

export interface Unread {
  readonly data: Buffer
  readonly tag: number
  /** What it takes of the window. */
  readonly charge: number
}

/** An entry is three 8-byte cells, then its bytes. The first cell is the tag, and these are the 32-bit words after it. */
const LENGTH = 2
const CHARGE = 3
const NEXT_WITH_TAG = 4
const IS_TAKEN = 5
const HEADER_CELLS = 3
/** Cell 0 is never used, so that it can mean no entry. */
const NONE = 0
/** A longer message stays a Buffer, which is small beside it. */
const LONGEST_INLINE = 1024
const TWO_RECORD_HEADERS = 16
const FIRST_CELLS = 256
/** Peers choose tags, and must not be able to choose ones that collide. */
const [LOW_FACTOR, HIGH_FACTOR] = [randomInt(2 ** 32) | 1, randomInt(2 ** 32) | 1]

const cellsFor = (length: number): number => HEADER_CELLS + (length > LONGEST_INLINE ? 0 : (length + 7) >>> 3)

/** Entries in a fixed amount of memory, which is not used again when they are taken. */
class Log {
  readonly tags: Float64Array
  readonly words: Uint32Array
  readonly long = new Map<number, Buffer>()
  /** The oldest entry that has not been taken, and where the next will go. */
  head = 1
  end = 1
  /** For each tag, its oldest entry that has not been taken and its newest. At most half of the slots are used. */
  readonly #slots: Uint32Array
  readonly #shift: number

  constructor(cells: number) {
    this.tags = new Float64Array(cells)
    this.words = new Uint32Array(this.tags.buffer)
    this.#shift = Math.clz32((2 * cells) / HEADER_CELLS)
    this.#slots = new Uint32Array(2 * 2 ** (32 - this.#shift))
  }

  #slotOf(tag: number): number {
    const hash = Math.imul(tag, LOW_FACTOR) + Math.imul(tag / 2 ** 32, HIGH_FACTOR)
    let slot = 2 * (Math.imul(hash ^ (hash >>> 16), LOW_FACTOR) >>> this.#shift)
    while (this.#slots[slot + 1] !== NONE && this.tags[this.#slots[slot + 1]] !== tag)
      slot = (slot + 2) % this.#slots.length
    return slot
  }

  oldestWith(tag: number): number {
    return this.#slots[this.#slotOf(tag)]
  }

  lengthAt(entry: number): number {
    return this.words[2 * entry + LENGTH]
  }

  bytesAt(entry: number): Uint8Array {
    return this.long.get(entry) ?? new Uint8Array(this.tags.buffer, 8 * (entry + HEADER_CELLS), this.lengthAt(entry))
  }

  /** A long message's bytes become the log's own. */
  append(data: Uint8Array, tag: number, charge: number): void {
    const [entry, slot] = [this.end, this.#slotOf(tag)]
    this.end += cellsFor(data.length)
    this.tags[entry] = tag
    this.words[2 * entry + LENGTH] = data.length
    this.words[2 * entry + CHARGE] = charge
    if (data.length > LONGEST_INLINE) this.long.set(entry, data as Buffer)
    else if (data.length > 0) this.bytesAt(entry).set(data)
    if (this.#slots[slot] === NONE) this.#slots[slot] = entry
    else this.words[2 * this.#slots[slot + 1] + NEXT_WITH_TAG] = entry
    this.#slots[slot + 1] = entry
  }

  /** It must be the oldest with its tag. */
  remove(entry: number): void {
    this.#slots[this.#slotOf(this.tags[entry])] = this.words[2 * entry + NEXT_WITH_TAG]
    this.words[2 * entry + IS_TAKEN] = 1
    this.long.delete(entry)
    this.head = this.nextFrom(this.head)
  }

  /** The first entry from here on that has not been taken, or `end`. */
  nextFrom(entry: number): number {
    let next = entry
    while (next < this.end && this.words[2 * next + IS_TAKEN] !== 0) next += cellsFor(this.lengthAt(next))
    return next
  }
}

const EMPTY = new Log(HEADER_CELLS)

export class Backlog {
  size = 0
  bytes = 0
  #log = EMPTY
  #cellsInUse = 0

  /** The tag of the oldest message, if there is one. */
  get oldestTag(): number | undefined {
    return this.size > 0 ? this.#log.tags[this.#log.head] : undefined
  }

  has(tag: number): boolean {
    return this.size > 0 && this.#log.oldestWith(tag) !== NONE
  }

  /** Of the oldest message with this tag, which must be there. */
  lengthOf(tag: number): number {
    return this.#log.lengthAt(this.#log.oldestWith(tag))
  }

  push({ data, tag, charge }: Unread): void {
    const cells = cellsFor(data.length)
    if (this.#log.end + cells > this.#log.tags.length) this.#renew(FIRST_CELLS + 2 * this.#cellsInUse)
    // A view would keep its whole batch alive, and be emptied if a neighbour's reader detached it.
    const isShared = data.length > LONGEST_INLINE && data.buffer.byteLength >= data.length + TWO_RECORD_HEADERS
    this.#log.append(isShared ? copyOf(data) : data, tag, charge)
    this.#cellsInUse += cells
    this.size++
    this.bytes += data.length
  }

  /** Takes the oldest message with this tag, which must be there. */
  take(tag: number): Unread {
    const log = this.#log
    const entry = log.oldestWith(tag)
    const message = {
      data: log.long.get(entry) ?? copyOf(log.bytesAt(entry)),
      tag,
      charge: log.words[2 * entry + CHARGE],
    }
    log.remove(entry)
    this.#cellsInUse -= cellsFor(message.data.length)
    this.size--
    this.bytes -= message.data.length
    if (this.size === 0 && log.tags.length > FIRST_CELLS) this.#log = EMPTY
    return message
  }

  #renew(cells: number): void {
    const old = this.#log
    this.#log = new Log(cells)
    for (let entry = old.head; entry < old.end; entry = old.nextFrom(entry + cellsFor(old.lengthAt(entry))))
      this.#log.append(old.bytesAt(entry), old.tags[entry], old.words[2 * entry + CHARGE])
  }
}
