// The frames of calls. `docs/patterns-protocol.md` specifies them.
import { padded, writeU32 } from '../channels/wire'
import { OUTGOING } from '../common/buffers'
import { isPlainObject, wrongType } from '../common/checks'
import { errorAt, rangeError, WeftError } from '../common/errors'
import type { Address } from '../common/types'
import { Decoder } from '../values/decode'
import { encodeInto } from '../values/encode'
import { Format } from '../values/format'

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
  Ready,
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
  let characters = 0
  for (const name of Object.keys(headers)) {
    const value = headers[name]
    if (typeof value !== 'string') throw wrongType(`the header ${JSON.stringify(name)}`, 'a string', value)
    characters += name.length + value.length
  }
  // No character has more than three bytes.
  const bytes = 3 * characters > MAX_HEADER_BYTES ? Buffer.byteLength(Object.entries(headers).flat().join('')) : 0
  if (bytes > MAX_HEADER_BYTES) throw rangeError(`headers may have ${MAX_HEADER_BYTES} bytes in all, not ${bytes}`)
  return headers as Headers
}

const allocateOutgoing = (length: number): Buffer => OUTGOING.allocate(length)

export function encodeHeaders(headers: unknown): Uint8Array {
  return encodeInto(allocateOutgoing, { ...checkHeaders(headers) }, 'headers')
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
  return maxMessageSize + Format.HeadBytes
}

/** Returns an error if an encoded value is larger than the peer accepts. */
export function checkSize(peer: Address, name: string, length: number, maxMessageSize: number): WeftError | undefined {
  if (length <= largestValue(maxMessageSize)) return undefined
  const why = `the ${name} has ${length - Format.HeadBytes} bytes, and its receiver's maxMessageSize is ${maxMessageSize}`
  return errorAt(peer, 'EMSGSIZE', why)
}

export function unreadable(why: string): WeftError {
  return new WeftError(why, { code: 'ERR_PROTOCOL' })
}

/** Reads a frame that is one value, whose typed arrays are views of the frame. Errors call the value by `name`. */
export function decodeValue(frame: Buffer, name: string): unknown {
  return new Decoder(frame).decode(name, unreadable)
}
