// The frames of calls. `docs/patterns-protocol.md` specifies them.
import { types } from 'node:util'
import type { Body } from '../channels/body'
import { expect, padded, writeU32 } from '../channels/wire'
import { wrongType } from '../common/checks'
import { errorAt, rangeError, type WeftError } from '../common/errors'
import { printable } from '../common/printable'
import type { Address } from '../common/types'
import { decodeValue } from '../values/decode'
import { encodePlain, encodeValue } from '../values/encode'
import { isPlainObject } from '../values/snapshot'
import { HEAD_BYTES } from '../values/wire'

export enum CallKind {
  Call = 1,
  Reply,
  Failed,
  Cancel,
  Item,
  End,
  Credit,
  Drain,
  Need,
}

export enum FailureReason {
  Threw,
  /** The method streams and the caller expects no stream, or the reverse. The method has not run. */
  WrongShape,
  Cancelled,
  Expired,
  /** The server could not read the request, so the method has not run. */
  BadRequest,
  /** The method has run, and what it gave cannot be sent. */
  BadReply,
  Overloaded,
  /** As `WrongShape`, but only running the method could show that. */
  WrongResult,
}

export enum CallFlag {
  ExpectsStream = 1,
  StreamsRequest = 2,
}

export const CALL_HEAD_BYTES = 8
/** The head, and the most that its headers can take. */
export const MAX_CALL_OVERHEAD = CALL_HEAD_BYTES + 2 ** 16
export const MAX_METHODS = 2 ** 16
const MAX_HEADER_BYTES = 8 << 10
const LONGEST_ERROR_TEXT = 16 << 10

export const FIRST_STREAM_WINDOW = 32 << 10
export const LARGEST_STREAM_WINDOW = 4 << 20
export const LEAST_ITEM_COST = 1024

/** `needed` is what the last NEED has said, if no item has come since. */
export function costOfItem(length: number, needed = 0): number {
  return Math.max(length, LEAST_ITEM_COST, needed)
}

export type Headers = Readonly<Record<string, string>>

export function checkHeaders(headers: unknown): Headers {
  if (!isPlainObject(headers)) throw wrongType('headers', 'a plain object', headers)
  let bytes = 0
  for (const [name, value] of Object.entries(headers)) {
    if (typeof value !== 'string') throw wrongType(`the header ${JSON.stringify(name)}`, 'a string', value)
    bytes += Buffer.byteLength(name) + Buffer.byteLength(value)
  }
  if (bytes > MAX_HEADER_BYTES) throw rangeError(`headers may have ${MAX_HEADER_BYTES} bytes in all, not ${bytes}`)
  return headers as Headers
}

export function encodeHeaders(headers: unknown): Uint8Array {
  return encodePlain(checkHeaders(headers), 'headers')
}

export function callHeadBytes(headers: Uint8Array | undefined): number {
  return CALL_HEAD_BYTES + padded(headers?.length ?? 0)
}

/** Fills in all of a CALL's head but its timeout. */
export function writeCallHead(head: Buffer, headers: Uint8Array | undefined, flags: number): void {
  writeU32(head, 4, (headers?.length ?? 0) | (flags << 16))
  if (headers) head.fill(0, CALL_HEAD_BYTES, callHeadBytes(headers)).set(headers, CALL_HEAD_BYTES)
}

/** 0 stands for none, and for one that is too long to matter. */
export function writeCallTimeout(head: Buffer, timeoutMs: number): void {
  writeU32(head, 0, timeoutMs < 2 ** 31 ? Math.max(1, Math.ceil(timeoutMs)) : 0)
}

export function isAsyncIterable(value: unknown): value is AsyncIterable<unknown> {
  return typeof (value as AsyncIterable<unknown> | undefined)?.[Symbol.asyncIterator] === 'function'
}

/** The largest value that an end accepts. The head is not counted, so an array of exactly `maxMessageSize` fits. */
export function largestValue(maxMessageSize: number): number {
  return maxMessageSize + HEAD_BYTES
}

/** Returns an error if an encoded value is larger than the peer accepts. */
export function checkSize(peer: Address, name: string, length: number, maxMessageSize: number): WeftError | undefined {
  if (length <= largestValue(maxMessageSize)) return undefined
  const why = `the ${name} has ${length - HEAD_BYTES} bytes, and its receiver's maxMessageSize is ${maxMessageSize}`
  return errorAt(peer, 'EMSGSIZE', why)
}

/** Anything can be thrown, even what throws again when it is looked at. */
export function encodeThrown(thrown: unknown): Body {
  const text = (value: unknown) => String(value).slice(0, LONGEST_ERROR_TEXT).toWellFormed()
  try {
    const isErrorLike = types.isNativeError(thrown) || (typeof thrown === 'object' && thrown && 'message' in thrown)
    const { name = 'Error', message, code } = (isErrorLike ? thrown : { message: thrown }) as Record<string, unknown>
    const sentCode = typeof code === 'string' ? text(code) : typeof code === 'number' ? code : undefined
    return encodeValue({ name: text(name), message: text(message), code: sentCode }, 'error')
  } catch {
    return encodeValue({ name: 'Error', message: 'the method threw something that has no text' }, 'error')
  }
}

export function decodeThrown(body: Buffer): Error {
  const thrown = decodeValue(body)
  expect(isPlainObject(thrown), 'an error is malformed')
  const { name, message, code } = thrown
  expect(typeof name === 'string' && typeof message === 'string', 'an error is malformed')
  const error = Object.defineProperty(new Error(message), 'name', { value: name, writable: true, configurable: true })
  // Node prints the stack, and this end's would only mislead.
  error.stack = printable(`${name}: ${message}`)
  return typeof code === 'string' || typeof code === 'number' ? Object.assign(error, { code }) : error
}
