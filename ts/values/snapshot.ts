// Checks a value, and copies its structure into what MessagePack can take. Typed arrays are set aside.
import { types } from 'node:util'
import { ExtData } from '@msgpack/msgpack'
import { MAX_PAYLOAD_BYTES, padded } from '../channels/wire'
import { OUTGOING } from '../common/buffers'
import { rangeError, typeError } from '../common/errors'
import { ATTACHMENT_BYTES, CONSTANTS, Extension, MAX_DEPTH, MAX_ITEMS, typeOfView } from './wire'

const [UNDEFINED, NEGATIVE_ZERO] = CONSTANTS.map((_, index) => new ExtData(Extension.Constant, Uint8Array.of(index)))

/** One from another realm, as under Jest, has another `Object.prototype`. */
export function isPlainObject(value: unknown): value is Record<string, unknown> {
  if (typeof value !== 'object' || value === null) return false
  const prototype = Object.getPrototypeOf(value)
  return prototype === Object.prototype || prototype === null || Object.getPrototypeOf(prototype) === null
}

function step(key: string | number): string {
  return /^[a-z_$][\w$]*$/i.test(`${key}`) ? `.${key}` : `[${JSON.stringify(key)}]`
}

export class Snapshot {
  readonly attachments: ArrayBufferView[] = []
  readonly root: unknown
  readonly #name: string
  readonly #ancestors: object[] = []
  readonly #keys: (string | number)[] = []
  #items = 0
  #attachedBytes = 0
  #characters = 0

  /** Errors call the value by `name`. */
  constructor(value: unknown, name: string) {
    this.#name = name
    this.root = this.#copy(value)
  }

  get #path(): string {
    return this.#name + this.#keys.map(step).join('')
  }

  #refuse(what: string): never {
    throw typeError(`${this.#path} is ${what}, which cannot be sent`)
  }

  #copy(value: unknown): unknown {
    this.#items++
    if (this.#items > MAX_ITEMS) throw rangeError(`${this.#name} has more than ${MAX_ITEMS} items; use a typed array`)
    switch (typeof value) {
      case 'undefined':
        return UNDEFINED
      case 'boolean':
        return value
      case 'number':
        return Object.is(value, -0) ? NEGATIVE_ZERO : value
      case 'bigint':
        return value >= -(2n ** 63n) && value < 2n ** 64n ? value : this.#refuse('a bigint of more than 64 bits')
      case 'string':
        this.#characters += value.length
        this.#checkSize()
        return value.isWellFormed() ? value : this.#refuse('a string with half a surrogate pair')
      case 'object':
        return value === null ? null : this.#copyObject(value)
      default:
        return this.#refuse(`a ${typeof value}`)
    }
  }

  #checkSize(): void {
    if (this.#attachedBytes + this.#characters > MAX_PAYLOAD_BYTES)
      throw rangeError(`${this.#name} has more than 2 GiB`)
  }

  #copyObject(value: object): unknown {
    if (ArrayBuffer.isView(value)) return this.#attach(value)
    if (Array.isArray(value) || isPlainObject(value)) return this.#copyContainer(value)
    if (types.isGeneratorObject(value)) this.#refuse('a generator (a stream must be async, and the whole value)')
    if (!types.isDate(value)) this.#refuse(`an instance of ${value.constructor?.name || 'a class'}`)
    return Number.isNaN(value.getTime()) ? this.#refuse('an invalid Date') : new Date(value.getTime())
  }

  #copyContainer(container: unknown[] | Record<string, unknown>): unknown {
    if (this.#ancestors.includes(container)) this.#refuse('part of a cycle')
    if (this.#ancestors.length === MAX_DEPTH)
      throw rangeError(`${this.#path} is nested deeper than ${MAX_DEPTH} levels`)
    this.#ancestors.push(container)
    const copy = Array.isArray(container) ? this.#copyArray(container) : this.#copyRecord(container)
    this.#ancestors.pop()
    return copy
  }

  #copyArray(array: unknown[]): unknown[] {
    const copy = []
    for (let index = 0; index < array.length; index++) {
      this.#keys.push(index)
      copy.push(this.#copy(array[index]))
      this.#keys.pop()
    }
    return copy
  }

  #copyRecord(record: Record<string, unknown>): Record<string, unknown> {
    const copy: Record<string, unknown> = {}
    for (const key of Object.keys(record)) {
      this.#keys.push(key)
      if (key === '__proto__') this.#refuse('a key that could replace a prototype')
      copy[this.#copy(key) as string] = this.#copy(record[key])
      this.#keys.pop()
    }
    return copy
  }

  #attach(view: ArrayBufferView): ExtData {
    const [type, offset] = [typeOfView(view), this.#attachedBytes]
    if (type === 0) this.#refuse('an unknown kind of typed array')
    this.attachments.push(view)
    this.#attachedBytes += padded(view.byteLength)
    this.#checkSize()
    const reference = OUTGOING.allocate(ATTACHMENT_BYTES)
    reference[0] = type
    reference.writeUInt32LE(offset, 1)
    reference.writeUInt32LE(view.byteLength, 5)
    return new ExtData(Extension.Attachment, reference)
  }
}
