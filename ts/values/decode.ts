// Builds a value from bytes that nothing vouches for. It allocates only for items that the limits and the bytes have room for.
import { Format, Limit, Tag } from './format'
import { Kind } from './kinds'
import { MANY_NAMES } from './names'
import { cutShort, Reader } from './reader'
import { collectionStep, propertyStep, Refusal } from './refusal'

/** What V8 takes for an item at most, roughly: for any item, and on top of that for an object, or a key that is spelled out. */
const [ITEM_FOOTPRINT, OBJECT_FOOTPRINT] = [32, 96]
/** Once an object has had this index, V8 keeps its indexes in a hash table. */
const SPARSE_INDEX = 2 ** 30

/** By slot, the names of the value that is being read. */
const names = new Array<string>(Format.NameSlots).fill('')

/** Reads the value that lies between two places in the bytes. */
export class Decoder {
  /** Whether the value has a typed array, which may be a view of the bytes. */
  hasViews = false
  readonly #reader: Reader
  readonly #length: number
  #items = 1
  #objects = 0
  #names = 0

  constructor(bytes: Buffer, start = 0, end = bytes.length) {
    this.#reader = new Reader(bytes, start, end)
    this.#length = end - start
  }

  /** About how much memory the value takes, once it has been read. */
  get footprint(): number {
    return this.#length + ITEM_FOOTPRINT * this.#items + OBJECT_FOOTPRINT * this.#objects
  }

  /** Throws what `fail` makes of a sentence that calls the value by `name`. */
  decode(name: string, fail: (why: string) => Error): unknown {
    const reader = this.#reader
    try {
      if (reader.byte() !== Format.Mark) throw new Refusal('does not start as an encoded value does')
      const version = reader.byte()
      if (version !== Format.Version)
        throw new Refusal(`has format version ${version}, and this weftnet reads version ${Format.Version}`)
      const value = this.#item(reader.byte(), 0)
      if (reader.bytesLeft > 0) throw new Refusal('has bytes after its end')
      return value
    } catch (error) {
      const why = error instanceof Refusal ? `${error.path(name)} ${error.predicate}` : (error as Error).message
      throw fail(`a value cannot be read: ${why}`)
    }
  }

  #count(items: number): void {
    this.#items += items
    if (this.#items > Limit.Items) throw new Refusal(`takes the value past ${Limit.Items} items`)
  }

  #enter(depth: number): void {
    this.#objects++
    if (depth > Limit.Depth) throw new Refusal(`is nested deeper than ${Limit.Depth} levels`)
  }

  #item(tag: Tag, depth: number): unknown {
    if (tag < Tag.ShortLatin1) return tag
    if (tag < Tag.LowName) return this.#reader.latin1(tag - Tag.ShortLatin1)
    switch (tag) {
      case Tag.Int32:
        return this.#reader.int32()
      case Tag.Float64:
      case Tag.WholeFloat64:
        return this.#reader.float()
      case Tag.Object:
        return this.#record(this.#newRecord(), depth + 1)
      case Tag.False:
        return false
      case Tag.True:
        return true
      case Tag.Null:
        return null
      default:
        if (tag >= Tag.ShortArray && tag < Tag.Binary) return this.#array(tag - Tag.ShortArray, depth + 1)
        return this.#rarerItem(tag, depth)
    }
  }

  #rarerItem(tag: Tag, depth: number): unknown {
    const reader = this.#reader
    if (tag >= Tag.Binary && tag < Tag.Undefined) return this.#binary(tag - Tag.Binary)
    if (tag >= Tag.Latin1 && tag <= Tag.Utf8) return reader.string(tag)
    if (tag >= Tag.Int64 && tag <= Tag.Uint128) return reader.bigint(tag)
    switch (tag) {
      case Tag.Undefined:
        return undefined
      case Tag.Uint32:
        return reader.uint32()
      case Tag.Array:
        return this.#array(reader.uint32(), depth + 1)
      case Tag.NullPrototypeObject:
        return this.#record(Object.setPrototypeOf({}, null), depth + 1)
      case Tag.Map:
      case Tag.Set:
        return this.#collection(tag === Tag.Map ? new Map() : new Set(), depth + 1)
      case Tag.Date:
        this.#objects++
        return reader.date()
      case Tag.Some:
        this.#enter(depth + 1)
        return this.#item(reader.byte(), depth + 1)
      default:
        throw new Refusal(`has the tag 0x${tag.toString(16)} where an item should be`)
    }
  }

  #binary(kind: Kind): unknown {
    this.#objects++
    if (kind === Kind.ArrayBuffer) this.#countHeavy()
    else this.hasViews = true
    return this.#reader.binary(kind)
  }

  #countHeavy(): void {
    this.#count(Limit.HeavyItems - 1)
    this.#objects += Limit.HeavyItems - 1
  }

  #array(length: number, depth: number): unknown[] {
    const reader = this.#reader
    this.#enter(depth)
    this.#count(length)
    if (length > reader.bytesLeft) throw cutShort()
    const isNumeric = length >= Format.ShortArrays && reader.isAtNumber
    // V8 remembers what the arrays that are made in each place come to hold.
    const array = isNumeric ? new Array<number>(length) : new Array<unknown>(length)
    let index = isNumeric ? reader.leadingNumbers(array) : 0
    try {
      for (; index < length; index++) {
        const tag = reader.byte()
        if (tag !== Tag.Hole) array[index] = this.#item(tag, depth)
      }
    } catch (error) {
      throw Refusal.within(error, array, `[${index}]`)
    }
    return array
  }

  /** V8 makes a hidden class for each new series of keys. Where keys keep being new, a hash table costs far less. */
  #newRecord(): Record<string, unknown> {
    const hasOddKeys = this.#names > MANY_NAMES && !this.#reader.isAtNameReference
    return hasOddKeys ? Object.setPrototypeOf(Object.create(null), Object.prototype) : {}
  }

  #record(record: Record<string, unknown>, depth: number): object {
    const reader = this.#reader
    let [keys, isSparse] = [0, false]
    this.#enter(depth)
    for (let tag = reader.byte(); tag !== Tag.End; tag = reader.byte(), keys++) {
      const slot = tag - Tag.LowName
      const key = slot >>> 0 < Format.RangeSize ? this.#nameIn(slot) : this.#key(tag)
      this.#count(2)
      // V8 would make room for every lower index too, up to 12 KB for a key of four digits.
      if (typeof key === 'number' && key > 2 * keys + 8 && !isSparse) isSparse = makeSparse(record)
      try {
        record[key] = this.#item(reader.byte(), depth)
      } catch (error) {
        throw Refusal.within(error, record, propertyStep(`${key}`))
      }
    }
    return record
  }

  #nameIn(slot: number): string {
    if (slot < this.#names) return names[slot]
    throw new Refusal('refers to a name that it has not spelled out')
  }

  /** A key that V8 takes for an index is returned as a number. */
  #key(tag: Tag): string | number {
    if (tag === Tag.HighName) return this.#nameIn(this.#reader.byte())
    this.#objects++
    if (tag === Tag.NewName) {
      const name = this.#reader.name()
      names[this.#names++ & (Format.NameSlots - 1)] = name
      return name
    }
    const isScalar = tag < Tag.LowName || (tag >= Tag.Int32 && tag <= Tag.Utf8 && tag !== Tag.Float64)
    if (!isScalar) throw new Refusal('has a key that is neither a string nor an integer')
    const key = `${this.#item(tag, 0)}`
    if (key === '__proto__') throw new Refusal('has the key __proto__, which could replace a prototype')
    return indexOf(key) ?? key
  }

  #collection(collection: Map<unknown, unknown> | Set<unknown>, depth: number): object {
    const reader = this.#reader
    const isMap = collection instanceof Map
    let index = 0
    const next = (tag: Tag) => {
      this.#count(1)
      const item = this.#item(tag, depth)
      index++
      return item
    }
    this.#enter(depth)
    this.#countHeavy()
    try {
      for (let tag = reader.byte(); tag !== Tag.End; tag = reader.byte()) {
        if (isMap) collection.set(next(tag), next(reader.byte()))
        else collection.add(next(tag))
      }
    } catch (error) {
      throw Refusal.within(error, collection, collectionStep(isMap, index))
    }
    if (collection.size * (isMap ? 2 : 1) !== index) throw new Refusal('has two keys that are the same in JavaScript')
    this.#objects += collection.size
    return collection
  }
}

/** V8 needs no help with an index of more digits. */
function indexOf(key: string): number | undefined {
  let index = 0
  if (key.length === 0 || key.length > 9 || (key.length > 1 && key[0] === '0')) return undefined
  for (let at = 0; at < key.length; at++) {
    const digit = key.charCodeAt(at) - 0x30
    if (digit >>> 0 > 9) return undefined
    index = 10 * index + digit
  }
  return index
}

function makeSparse(record: Record<number, unknown>): true {
  if (SPARSE_INDEX in record) return true
  record[SPARSE_INDEX] = undefined
  delete record[SPARSE_INDEX]
  return true
}
