// A value spells each of its keys out once, and then refers to that name by its slot. What is kept from one value to the next is only a
// cache, so every value can be read alone.
import { Format, mayBeName, Tag } from './format'
import { Refusal } from './refusal'
import type { Snippet, Writer } from './writer'

const MOST_CACHED_NAMES = 4096
/** A value that has spelled so many names is swamped: most of its keys never come again. */
export const MANY_NAMES = 2 * Format.NameSlots
/** From then on, one new key in so many becomes a name. A key that does come again still becomes one before long. */
const NAMED_WHEN_SWAMPED = 31

class Name {
  readonly key: string | undefined
  /** How many names its writer had spelled out before it last spelled this one. */
  serial = -1
  /** The name that followed this one last time. Most keys come in the same order again, which spares a look-up. */
  next: Name = this
  spelling: Snippet | undefined = undefined

  constructor(key?: string) {
    this.key = key
  }
}

/** What it writes depends on the value alone, and never on what is in its cache. */
export class NameWriter {
  readonly #writer: Writer
  readonly #names = new Map<string, Name>()
  #last = new Name()
  #spelled = 0
  #spelledBeforeValue = 0
  #passedOver = 0

  constructor(writer: Writer) {
    this.#writer = writer
  }

  beginValue(): void {
    this.#spelledBeforeValue = this.#spelled
    this.#passedOver = 0
    // V8 would box a larger count.
    if (this.#spelled < 2 ** 29) return
    this.#forgetUnused()
    this.#spelled = this.#spelledBeforeValue = 0
  }

  /** Returns false, and writes nothing, for a key that is not to be a name. */
  tryWrite(key: string): boolean {
    const guess = this.#last.next
    let name = guess.key === key ? guess : this.#names.get(key)
    if (name && this.#hasSlot(name)) {
      this.#refer((name.serial - this.#spelledBeforeValue) & (Format.NameSlots - 1))
    } else {
      const isSwamped = this.#spelled - this.#spelledBeforeValue > MANY_NAMES
      if (isSwamped && ++this.#passedOver % NAMED_WHEN_SWAMPED !== 0) return false
      name ??= this.#add(key)
      if (!name) return false
      this.#spell(name, key)
    }
    if (name !== guess) this.#last.next = name
    this.#last = name
    return true
  }

  #hasSlot({ serial }: Name): boolean {
    return serial >= this.#spelledBeforeValue && this.#spelled - serial <= Format.NameSlots
  }

  #refer(slot: number): void {
    if (slot < Format.RangeSize) this.#writer.tag(Tag.LowName + slot)
    else this.#writer.tagAndByte(Tag.HighName, slot)
  }

  #spell(name: Name, key: string): void {
    const writer = this.#writer
    if (name.spelling) {
      writer.repeat(name.spelling)
    } else {
      const start = writer.position
      writer.tag(Tag.NewName)
      writer.string(key)
      // A name that comes only once is not worth the copy.
      if (name.serial >= 0) name.spelling = writer.snippetFrom(start)
    }
    name.serial = this.#spelled++
  }

  #add(key: string): Name | undefined {
    if (2 * key.length >= Format.LongestNameBytes || !mayBeName(key)) return undefined
    if (this.#names.size === MOST_CACHED_NAMES) this.#forgetUnused()
    const name = new Name(key)
    this.#names.set(key, name)
    return name
  }

  #forgetUnused(): void {
    for (const [key, name] of this.#names) {
      name.next = name
      if (!this.#hasSlot(name)) this.#names.delete(key)
    }
    this.#last = new Name()
  }
}

const READ_NAME_BITS = 10
/** By a hash of their bytes. V8 need not look a key up in its table of strings if it has met that very string as a key before. */
const readNames = new Array<string>(1 << READ_NAME_BITS).fill('')
/** For each of `readNames`, its length and its bytes. */
const readSpellings = new Uint8Array(Format.RangeSize << READ_NAME_BITS)

/** The name that these Latin-1 bytes spell. They are a short string's, so its tag is before them. */
export function nameOf(bytes: Buffer, start: number, length: number): string {
  const last = start + length - 1
  const sample = bytes[last] | (bytes[last - 1] << 8) | (bytes[last - (length >> 1)] << 16) | (length << 24)
  const place = Math.imul(sample, 0x9e3779b1) >>> (32 - READ_NAME_BITS)
  const spelling = place * Format.RangeSize + 1
  let differences = readSpellings[spelling - 1] ^ length
  for (let index = 0; index < length; index++) differences |= readSpellings[spelling + index] ^ bytes[start + index]
  if (differences !== 0) {
    readNames[place] = checkName(bytes.toString('latin1', start, start + length))
    readSpellings[spelling - 1] = length
    for (let index = 0; index < length; index++) readSpellings[spelling + index] = bytes[start + index]
  }
  return readNames[place]
}

export function checkName(key: string): string {
  if (mayBeName(key)) return key
  throw new Refusal(`has the name ${key === '__proto__' ? key : 'of an index'}, which is not allowed`)
}
