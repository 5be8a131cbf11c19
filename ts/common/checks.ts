// Checks what callers pass, and names what is wrong. Limits that depend on the engine are checked there.
import { inspect, types } from 'node:util'
import type { AddressParts } from '../binding'
import { OUTGOING } from './buffers'
import { rangeError, typeError } from './errors'
import type { Deadline } from './types'

type Options = Record<string, unknown>

export function wrongType(name: string, expected: string, value: unknown): TypeError {
  return typeError(
    `${name} must be ${expected}, not ${inspect(value, { depth: 0, maxStringLength: 80, maxArrayLength: 4, breakLength: Infinity })}`,
  )
}

export function integer(name: string, value: unknown, most = Number.MAX_SAFE_INTEGER): number {
  if (typeof value !== 'number') throw wrongType(name, 'a number', value)
  if (Number.isInteger(value) && value >= 0 && value <= most) return value
  throw rangeError(`${name} must be an integer from 0 to ${most}, not ${value}`)
}

/** A duration or a limit: any number from 0, and Infinity too. */
export function amount(name: string, value: unknown): number {
  if (typeof value !== 'number') throw wrongType(name, 'a number', value)
  if (value >= 0) return value
  throw rangeError(`${name} must be 0 or more, not ${value}`)
}

export function text(name: string, value: unknown): string {
  if (typeof value === 'string') return value
  throw wrongType(name, 'a string', value)
}

export function flag(name: string, value: unknown): boolean {
  if (typeof value === 'boolean') return value
  throw wrongType(name, 'a boolean', value)
}

export function callback(name: string, value: unknown): void {
  if (value !== undefined && typeof value !== 'function') throw wrongType(name, 'a function', value)
}

/** An object from another realm, as under Jest, has another `Object.prototype`. */
export function isPlainObject(value: unknown): value is Options {
  if (typeof value !== 'object' || value === null) return false
  const prototype = Object.getPrototypeOf(value)
  return prototype === Object.prototype || prototype === null || Object.getPrototypeOf(prototype) === null
}

export function optionsOf(value: unknown, name = 'options'): Options {
  if (value === undefined) return {}
  if (typeof value === 'object' && value !== null && !Array.isArray(value)) return value as Options
  throw wrongType(name, 'an object', value)
}

export function optional<T>(options: Options, name: string, check: (name: string, value: unknown) => T): T | undefined {
  const value = options[name]
  return value === undefined ? undefined : check(name, value)
}

export const MANAGER = [
  'provider',
  'devices',
  'spinMicroseconds',
  'sharedSendBuffers',
  'sharedReceiveBuffers',
  'registrationCacheBytes',
]
const DEADLINE = ['timeoutMs', 'signal']

/** A misspelt `secret` must not open a listener to everyone. One object may serve both `listen` and `connect`. */
export function refuseUnknown(options: Options, known: string[]): void {
  const unknown = Object.keys(options).find((name) => !known.includes(name) && options[name] !== undefined)
  if (unknown === undefined) return
  const hint = MANAGER.includes(unknown)
    ? 'it belongs to `new ConnectionManager()`'
    : `the options are ${known.join(', ')}`
  throw typeError(`unknown option ${inspect(unknown)}: ${hint}`)
}

/** For a call on something that is open, whose `others` options it checks itself. An ignored one could wait for ever. */
export function deadlineOf(value: unknown, ...others: string[]): Deadline {
  if (value !== undefined) refuseUnknown(optionsOf(value), [...DEADLINE, ...others])
  return deadlineAmong(value)
}

/** On Node 20 each signal has a hidden class of its own, which makes reading a property slow. So the usual case reads none. */
function isSignal(value: AbortSignal): boolean {
  if (value instanceof AbortSignal) return true
  const { addEventListener, aborted } = Object(value)
  return typeof addEventListener === 'function' && typeof aborted === 'boolean'
}

/** For options that are checked as a whole elsewhere. */
export function deadlineAmong(value: unknown): Deadline {
  const options = optionsOf(value)
  const signal = options.signal as AbortSignal | undefined
  if (signal !== undefined && !isSignal(signal)) throw wrongType('signal', 'an AbortSignal', signal)
  return { timeoutMs: optional(options, 'timeoutMs', amount), signal }
}

/** node:net and node:tls take their options in the address. Ignored there, these would leave a connection unguarded. */
export function refuseMisplaced(address: object, options: unknown): void {
  const name = ['secret', 'tls', 'admit', 'headers'].find(
    (name) => name in address && optionsOf(options)[name] === undefined,
  )
  if (name) throw typeError(`${name} is no part of an address: give it in the options, which are the last argument`)
}

export function addressesOf(value: unknown, options: unknown): (string | AddressParts)[] {
  const all: unknown[] = Array.isArray(value) ? value : [value]
  if (all.length === 0 || all.length > 8) throw rangeError(`there must be 1 to 8 addresses, not ${all.length}`)
  return Array.from(all, (address) => {
    if (typeof address === 'string' || address instanceof URL) return `${address}`
    if (typeof address !== 'object' || address === null || !('host' in address))
      throw wrongType('address', "'host:port' or { host, port }", address)
    refuseMisplaced(address, options)
    const { host, port, provider } = address as Options
    return {
      host: text('address.host', host),
      port: integer('address.port', port, 65535),
      provider: provider === undefined ? undefined : text('address.provider', provider),
    }
  })
}

/** A view whose memory has been transferred to another thread looks empty. */
export function refuseDetached(name: string, { buffer }: ArrayBufferView): void {
  try {
    if (buffer.byteLength === 0) new Uint8Array(buffer)
  } catch {
    throw typeError(`the memory of ${name} has been detached`)
  }
}

export function viewOf(name: string, value: unknown): Uint8Array {
  if (types.isUint8Array(value)) return value
  if (!ArrayBuffer.isView(value))
    throw wrongType(name, "a Buffer, TypedArray or DataView, such as a Region's `data`", value)
  refuseDetached(name, value)
  return new Uint8Array(value.buffer, value.byteOffset, value.byteLength)
}

export function viewsOf(value: unknown): Uint8Array[] {
  return Array.isArray(value) ? Array.from(value, (part) => viewOf('each part of data', part)) : [viewOf('data', value)]
}

/** One view, or several to gather. */
export function dataOf(value: unknown): Uint8Array | Uint8Array[] {
  if (typeof value === 'string') return OUTGOING.encode(value)
  if (Array.isArray(value)) return viewsOf(value)
  if (types.isAnyArrayBuffer(value)) return new Uint8Array(value)
  if (ArrayBuffer.isView(value)) return viewOf('data', value)
  throw wrongType(
    'data',
    'a string, Buffer, TypedArray, DataView, ArrayBuffer or array of views (`encode` makes a Buffer of any value)',
    value,
  )
}

export function sizeOf(data: Uint8Array | Uint8Array[]): number {
  return Array.isArray(data) ? data.reduce((size, part) => size + part.length, 0) : data.length
}
