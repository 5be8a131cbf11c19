// Walks a value once, checking it and writing it as it goes.
import { types } from 'node:util'
import type { Body } from '../channels/body'
import { gather } from '../common/buffers'
import { rangeError, typeError } from '../common/errors'
import { Format, Limit, Tag } from './format'
import { Kind, kindOf } from './kinds'
import { releaseLent } from './lend'
import { NameWriter } from './names'
import { collectionStep, propertyStep, Refusal } from './refusal'
import { Writer } from './writer'

/** An object with more keys than this is a dictionary, whose keys are not likely to come again. */
const MOST_NAMED_KEYS = 200

const { getPrototypeOf } = Object

class Encoder {
  /** A getter in the value may encode another value. */
  isBusy = false
  readonly #writer = new Writer()
  readonly #names = new NameWriter(this.#writer)
  #itemsLeft = 0

  encode(value: unknown, name: string, headroom: number): Body {
    this.isBusy = true
    try {
      this.#writer.begin(headroom)
      this.#names.beginValue()
      this.#itemsLeft = Limit.Items - 1
      this.#item(value, 0)
      return this.#writer.finish()
    } catch (error) {
      this.#writer.abandon()
      releaseLent(value)
      throw error instanceof Refusal ? errorOf(error, name) : error
    } finally {
      this.isBusy = false
    }
  }

  #count(items: number): void {
    this.#itemsLeft -= items
    if (this.#itemsLeft < 0)
      throw new Refusal(
        `takes the value past ${Limit.Items} items; put numbers in a typed array, or stream the value in parts`,
        true,
      )
  }

  #item(value: unknown, depth: number): void {
    const writer = this.#writer
    if (typeof value === 'string') writer.string(value)
    else if (typeof value === 'number') writer.number(value)
    else if (typeof value === 'boolean') writer.tag(value ? Tag.True : Tag.False)
    else if (value === null) writer.tag(Tag.Null)
    else if (typeof value === 'object') this.#object(value, depth + 1)
    else if (value === undefined) writer.tag(Tag.Undefined)
    else if (typeof value === 'bigint') writer.bigint(value)
    else throw new Refusal(`is a ${typeof value}`)
  }

  #object(value: object, depth: number): void {
    const prototype: object | null = getPrototypeOf(value)
    if (prototype === Object.prototype) this.#record(Tag.Object, value, depth)
    else if (prototype === Array.prototype && Array.isArray(value)) this.#array(value, depth)
    else if (prototype === null) this.#record(Tag.NullPrototypeObject, value, depth)
    else this.#instance(value, kindOf(prototype), depth)
  }

  #instance(value: object, kind: Kind | undefined, depth: number): void {
    if (kind === undefined) throw strangeObject(value)
    if (kind < Kind.ArrayBuffer && ArrayBuffer.isView(value)) this.#writer.binary(kind, value)
    else if (kind === Kind.Object) this.#record(Tag.Object, value, depth)
    else if (kind === Kind.Array && Array.isArray(value)) this.#array(value, depth)
    else if (kind === Kind.Date && types.isDate(value)) this.#date(value)
    else if (kind === Kind.Map && types.isMap(value)) this.#collection(value, true, depth)
    else if (kind === Kind.Set && types.isSet(value)) this.#collection(value, false, depth)
    else if (kind === Kind.ArrayBuffer && types.isArrayBuffer(value)) this.#arrayBuffer(value)
    else throw new Refusal(`is a proxy or an imitation of a ${value.constructor.name}`)
  }

  #record(tag: Tag, record: object, depth: number): void {
    if (depth > Limit.Depth) throw tooDeep()
    const keys = Object.keys(record)
    let index = 0
    if (keys[0] === '0' && isListLike(record)) throw new Refusal('is a list that is no ordinary array')
    this.#count(2 * keys.length)
    this.#writer.tag(tag)
    try {
      for (; index < keys.length; index++) {
        const key = keys[index]
        const isNamed = keys.length <= MOST_NAMED_KEYS && this.#names.tryWrite(key)
        if (!isNamed) this.#plainKey(key)
        this.#item(record[key as keyof object], depth)
      }
    } catch (error) {
      throw Refusal.within(error, record, propertyStep(keys[index]))
    }
    this.#writer.tag(Tag.End)
  }

  #plainKey(key: string): void {
    if (key === '__proto__') throw new Refusal('is a key that could replace a prototype')
    this.#writer.string(key)
  }

  #array(array: unknown[], depth: number): void {
    if (depth > Limit.Depth) throw tooDeep()
    const { length } = array
    let index = 0
    this.#count(length)
    if (length < Format.ShortArrays) this.#writer.tag(Tag.ShortArray + length)
    else this.#writer.tagAndWord(Tag.Array, length)
    try {
      if (length >= Format.ShortArrays) index = this.#writer.leadingNumbers(array, length)
      for (; index < length; index++) {
        const item = array[index]
        if (item === undefined && !(index in array)) this.#writer.tag(Tag.Hole)
        else this.#item(item, depth)
      }
    } catch (error) {
      throw Refusal.within(error, array, `[${index}]`)
    }
  }

  #collection(collection: Map<unknown, unknown> | Set<unknown>, isMap: boolean, depth: number): void {
    if (depth > Limit.Depth) throw tooDeep()
    refuseProperties(collection)
    let index = 0
    const add = (item: unknown) => {
      this.#count(1)
      this.#item(item, depth)
      index++
    }
    this.#count(Limit.HeavyItems - 1)
    this.#writer.tag(isMap ? Tag.Map : Tag.Set)
    try {
      collection.forEach((item, key) => {
        if (isMap) add(key)
        add(item)
      })
    } catch (error) {
      throw Refusal.within(error, collection, collectionStep(isMap, index))
    }
    this.#writer.tag(Tag.End)
  }

  #date(date: Date): void {
    refuseProperties(date)
    if (Number.isNaN(date.getTime())) throw new Refusal('is an invalid Date')
    this.#writer.date(date.getTime())
  }

  #arrayBuffer(memory: ArrayBuffer): void {
    refuseProperties(memory)
    this.#count(Limit.HeavyItems - 1)
    // No view can be made of one that is detached.
    this.#writer.binary(Kind.ArrayBuffer, memory.byteLength === 0 ? new Uint8Array(0) : new Uint8Array(memory))
  }
}

function isListLike(record: object): boolean {
  return types.isArgumentsObject(record) || Array.isArray(record) || ArrayBuffer.isView(record)
}

function tooDeep(): Refusal {
  return new Refusal(`is nested deeper than ${Limit.Depth} levels`, true)
}

function strangeObject(value: object): Refusal {
  if (types.isGeneratorObject(value)) return new Refusal('is a generator (a stream must be async, and the whole value)')
  if (typeof (value as Iterator<unknown>).next === 'function')
    return new Refusal('is an iterator (copy it with `[...iterator]`)')
  const Class: unknown = value.constructor
  if (typeof Class !== 'function' || Class.prototype !== getPrototypeOf(value))
    return new Refusal('is an object that inherits from another (copy it with `{ ...object }`)')
  return new Refusal(`is an instance of ${Class.name || 'a class'}`)
}

function refuseProperties(instance: object): void {
  const [key] = Object.keys(instance)
  if (key === undefined) return
  throw Refusal.within(new Refusal(`is a property of a ${instance.constructor.name}`), instance, propertyStep(key))
}

/** A cycle is noticed only once it has taken the walk past a limit. */
function errorOf(refusal: Refusal, name: string): Error {
  const { cycleDepth, predicate, isPastLimit } = refusal
  if (cycleDepth >= 0) return typeError(`${refusal.path(name, cycleDepth)} is part of a cycle, which cannot be sent`)
  const sentence = `${refusal.path(name)} ${predicate}`
  return isPastLimit ? rangeError(sentence) : typeError(`${sentence}, which cannot be sent`)
}

const shared = new Encoder()

/**
 * The body's first part starts with `headroom` bytes for the caller to fill. The caller must release the body. If this throws, what
 * was lent in the value has been released. Errors call the value by `name`.
 */
export function encodeValue(value: unknown, name: string, headroom = 0): Body {
  return (shared.isBusy ? new Encoder() : shared).encode(value, name, headroom)
}

/** The value in one piece, which `allocate` gives the memory for. */
export function encodeInto(allocate: (length: number) => Buffer, value: unknown, name: string): Buffer {
  const body = encodeValue(value, name)
  try {
    return gather(body.parts, allocate(body.length))
  } finally {
    body.release()
  }
}
