// The frames of topics. `docs/patterns-protocol.md` specifies them.
import { isUtf8 } from 'node:buffer'
import { expect, MAX_CONTROL_BYTES } from '../channels/wire'
import { OUTGOING } from '../common/buffers'
import { wrongType } from '../common/checks'
import { rangeError, typeError } from '../common/errors'
import type { Topic, TopicFilter } from './types'

export enum TopicKind {
  Subscribe = 1,
  Subscribed,
  Unsubscribe,
  Unsubscribed,
  Topic,
  Message,
  Credit,
  Stalled,
  Gap,
  End,
  Widen,
  List,
  Listed,
}

/** In the order of their codes. */
export const SLOW_POLICIES = ['wait', 'drop', 'latest'] as const
export type SlowPolicy = (typeof SLOW_POLICIES)[number]

/** The causes that a GAP can have, in the order of their codes. */
export const GAP_CAUSES = ['slow', 'too-large'] as const

enum FilterType {
  Name,
  Id,
  Prefix,
}

export const MAX_SUBSCRIPTIONS = 2 ** 14
export const MAX_FILTERS = 2 ** 16
export const MAX_TOPIC_IDS = 2 ** 16
/** What SUBSCRIBE has room for. */
export const MAX_FILTER_BYTES = MAX_CONTROL_BYTES - 16
export const MAX_WINDOW = 2 ** 30
const MAX_NAME_BYTES = 255
/** Bounds on the messages kept for want of room: by a publisher for each subscriber, and by each 'latest' subscription. */
export const MOST_KEPT_TOPICS = 2 ** 18
export const MOST_KEPT_BYTES = 2 ** 31
/** Bounds on a publisher's retained messages. */
export const MOST_RETAINED_TOPICS = 2 ** 16
export const MOST_RETAINED_BYTES = 256 << 20

export function costOfMessage(length: number): number {
  return Math.max(length, 64)
}

/** The rule of the window: a message must fit, unless nothing else is unread. */
export function admits(window: number, unread: number, cost: number): boolean {
  return unread === 0 || unread + cost <= window
}

function checkName(name: string, value: string): string {
  if (!value.isWellFormed()) throw typeError(`${name} has half a surrogate pair, which UTF-8 cannot hold`)
  const bytes = Buffer.byteLength(value)
  if (bytes > MAX_NAME_BYTES) throw rangeError(`${name} may have ${MAX_NAME_BYTES} bytes, not ${bytes}`)
  return value
}

export function checkTopic(topic: unknown): Topic {
  if (typeof topic === 'string') return checkName('a topic', topic)
  if (typeof topic !== 'bigint') throw wrongType('a topic', 'a string or a bigint', topic)
  if (BigInt.asUintN(64, topic) !== topic) throw rangeError(`a topic's id must be from 0 to 2^64 - 1, not ${topic}`)
  return topic
}

export function checkFilter(filter: unknown): TopicFilter {
  if (typeof filter !== 'object' || filter === null) return checkTopic(filter)
  const { prefix } = filter as { prefix?: unknown }
  if (typeof prefix !== 'string') throw wrongType('a filter', 'a string, a bigint or { prefix: string }', filter)
  return { prefix: checkName('a prefix', prefix) }
}

export function encodeFilter(filter: TopicFilter): Buffer {
  const text = typeof filter === 'object' ? filter.prefix : filter
  const bytes = OUTGOING.allocate(2 + (typeof text === 'bigint' ? 8 : Buffer.byteLength(text)))
  bytes[0] = typeof filter === 'object' ? FilterType.Prefix : typeof text === 'bigint' ? FilterType.Id : FilterType.Name
  bytes[1] = bytes.length - 2
  if (typeof text === 'bigint') bytes.writeBigUInt64LE(text, 2)
  else bytes.write(text, 2)
  return bytes
}

export function decodeFilters(bytes: Buffer, most: number): TopicFilter[] {
  const filters = []
  for (let at = 0; at < bytes.length; at += 2 + bytes[at + 1]) {
    expect(filters.length < most, 'it has sent too many filters')
    expect(at + 2 + bytes[at + 1] <= bytes.length, 'a filter is cut short')
    filters.push(decodeFilter(bytes[at], bytes.subarray(at + 2, at + 2 + bytes[at + 1])))
  }
  return filters
}

export function decodeTopic(bytes: Buffer): Topic {
  const [topic] = decodeFilters(bytes, 1)
  expect(typeof topic === 'string' || typeof topic === 'bigint', 'a topic is malformed')
  return topic
}

function decodeFilter(type: FilterType, content: Buffer): TopicFilter {
  if (type === FilterType.Id && content.length === 8) return content.readBigUInt64LE()
  expect((type === FilterType.Name || type === FilterType.Prefix) && isUtf8(content), 'a filter is malformed')
  return type === FilterType.Name ? `${content}` : { prefix: `${content}` }
}
