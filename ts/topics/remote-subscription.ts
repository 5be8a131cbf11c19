// One subscription at its publisher: its window, what it has been told of topics, and what it has missed.

import { Body } from '../channels/body'
import type { Multiplexer } from '../channels/multiplexer'
import type { Outbox } from '../channels/outbox'
import { expect, u64 } from '../channels/wire'
import type { Clock } from '../common/clock'
import { Heap, type HeapItem } from '../common/heap'
import { KeptMessages, type KeptTotals } from './kept-messages'
import type { RetainedMessage, RetainedMessages } from './retained'
import type { Route, Routes } from './routes'
import type { Topic, TopicFilter } from './types'
import {
  admits,
  costOfMessage,
  encodeFilter,
  GAP_CAUSES,
  MOST_RETAINED_BYTES,
  type SlowPolicy,
  TopicKind,
} from './wire'

/** A subscriber chooses its windows, so what it can make the publisher queue for its link is bounded here. */
export const MOST_QUEUED_BYTES = 64 << 20

/** A publish that waits for room. */
export interface WaitingPublish extends HeapItem {
  readonly topic: Topic
  readonly body: Body
  retains: boolean
  /** The subscription in whose heap it is. Only the oldest of each topic is in one. */
  blocker: RemoteSubscription | undefined
  /** It must not call back. */
  done(error: Error | undefined): void
}

/** What all of a publisher's subscriptions share. */
export interface Feed {
  readonly routes: Routes<RemoteSubscription>
  readonly retained: RetainedMessages
  readonly clock: Clock
  /** Infinity is never. */
  readonly slowTimeoutMs: number
  /** The publishes that wait for this subscription may be able to go. */
  handleRoom(subscription: RemoteSubscription): void
}

/** What a subscriber's subscriptions share. */
export interface SubscriberAccount {
  readonly multiplexer: Multiplexer
  delivered: number
  dropped: number
  readonly kept: KeptTotals
  /** It has been sent lent memory, for which a publish waits. */
  handleLent(): void
  /** A subscription has turned a publish away. It is full until `handleNotFull`. */
  handleRefusal(subscription: RemoteSubscription): void
  handleNotFull(subscription: RemoteSubscription): void
}

export interface SubscriptionTerms {
  readonly channel: number
  readonly filters: readonly TopicFilter[]
  readonly policy: SlowPolicy
  readonly window: number
  /** Left from an earlier connection. */
  readonly unread: number
}

export class RemoteSubscription {
  readonly filters: readonly TopicFilter[]
  readonly policy: SlowPolicy
  readonly blocked = new Heap<WaitingPublish>()
  /** Whether publishes wait for it. */
  isWaitedFor: boolean
  readonly #feed: Feed
  readonly #subscriber: SubscriberAccount
  readonly #outbox: Outbox
  readonly #channel: number
  readonly #window: number
  /** The cost of what has been sent, and of what has been reported read. */
  #sent: number
  #read = 0
  /** How many messages have matched, and how many of those were too large. */
  #offered = 0
  #tooLarge = 0
  /** How many of each have been sent or reported missing. */
  #told = 0
  #toldTooLarge = 0
  /** A 'wait' subscription that has timed out has caught up once it has read this much. */
  #sentAtLastDrop = 0
  #isStalled = false
  /** The length of the message that it has turned away, until it has room for that. */
  #refusedLength: number | undefined
  readonly #kept: KeptMessages
  /** The next retained message that it has yet to be offered, and those after it. */
  #owed: RetainedMessage | undefined
  #laterOwed: Iterator<RetainedMessage, undefined> | undefined
  /** A bit for each topic id that it has been told. */
  #named = new Uint8Array(0)
  #epoch = 0

  constructor(feed: Feed, subscriber: SubscriberAccount, terms: SubscriptionTerms) {
    this.#feed = feed
    this.#subscriber = subscriber
    this.#outbox = subscriber.multiplexer.outbox
    this.filters = terms.filters
    this.policy = terms.policy
    this.#channel = terms.channel
    this.#window = terms.window
    this.#sent = terms.unread
    this.#kept = new KeptMessages(subscriber.kept)
    this.isWaitedFor = terms.policy === 'wait'
  }

  get takesLent(): boolean {
    return this.isWaitedFor && !this.#subscriber.multiplexer.link.sharesMemory
  }

  /** What has left and is known to be holding it up. */
  get stalledBytes(): number {
    const queued = this.#outbox.queuedBytesOn(this.#channel)
    return this.#isStalled ? Math.max(0, this.#sent - this.#read - queued) : 0
  }

  #accepts(length: number): boolean {
    return length <= this.#subscriber.multiplexer.peerMaxBytes
  }

  #hasRoom(length: number): boolean {
    const outbox = this.#outbox
    const isBackedUp = outbox.queuedBytes >= MOST_QUEUED_BYTES && outbox.queuedBytesOn(this.#channel) > 0
    return !isBackedUp && admits(this.#window, this.#sent - this.#read, costOfMessage(length))
  }

  get #isBehind(): boolean {
    return this.#owed !== undefined || this.#kept.size > 0
  }

  /** Whether a publish with this place in the order of calls has to wait for it. */
  holdsUp(length: number, order: number): boolean {
    if (!this.isWaitedFor || !this.#accepts(length)) return false
    const first = this.blocked.first
    return (first !== undefined && first.order < order) || this.#isBehind || !this.#hasRoom(length)
  }

  /** A publish is waiting for it, or has been turned away. */
  handleHoldingUp(length: number): void {
    this.#stall()
    this.#refusedLength ??= length
    this.#subscriber.handleRefusal(this)
  }

  endHoldingUpIfRoom(): void {
    if (this.#refusedLength !== undefined && this.#hasRoom(this.#refusedLength)) this.#endHoldingUp()
  }

  #endHoldingUp(): void {
    this.#refusedLength = undefined
    this.#subscriber.handleNotFull(this)
  }

  /** Its messages are dropped until it has caught up. Call `handleRoom` afterwards. */
  stopWaitingFor(): void {
    this.#endHoldingUp()
    this.isWaitedFor = false
    this.#sentAtLastDrop = this.#sent
  }

  #stall(): void {
    if (this.#isStalled) return
    this.#isStalled = true
    this.#sendFrame(TopicKind.Stalled, 0)
  }

  /** From now on it is owed the retained messages, which go as it has room, and before any other. */
  start(): void {
    this.#laterOwed = this.#feed.retained.matching(this.filters)
    this.#owed = this.#laterOwed.next().value
    this.#payOwed((length) => this.#hasRoom(length))
  }

  #payOwed(mayGo: (length: number) => boolean): void {
    while (this.#owed && (!this.#accepts(this.#owed.data.length) || mayGo(this.#owed.data.length)))
      this.#offerOwed(true)
    if (this.#owed) this.#stall()
  }

  /** A message that does not wait is about to follow what is owed, and may replace some of it at the publisher. */
  #keepOwed(): void {
    while (this.#owed) this.#offerOwed(false)
  }

  #offerOwed(sends: boolean): void {
    const { topic, data } = this.#owed as RetainedMessage
    const body = new Body([data])
    this.#owed = this.#laterOwed?.next().value
    // A lookup can begin a new epoch, so none is made while a publish holds its route.
    if (sends && this.#accepts(data.length))
      this.#send(this.#feed.routes.find(topic), body, this.#offered++, this.#tooLarge)
    else this.#keepOrDrop(topic, body, true)
    body.release()
  }

  /**
   * Sends a message, or keeps or drops it if there is no room. If it is waited for, the publish has found room already,
   * and its other subscriptions must not take that away.
   */
  offer(route: Route<RemoteSubscription>, body: Body): void {
    if (this.#owed && !this.isWaitedFor) this.#keepOwed()
    const mayGo = this.isWaitedFor || (this.#kept.size === 0 && this.#hasRoom(body.length))
    if (mayGo && this.#accepts(body.length)) this.#send(route, body, this.#offered++, this.#tooLarge)
    else this.#keepOrDrop(route.topic, body, false)
  }

  #keepOrDrop(topic: Topic, body: Body, isRetained: boolean): void {
    const [number, kept] = [this.#offered++, this.#kept]
    const [keptBefore, position] = [kept.size, { number, tooLarge: this.#tooLarge }]
    if (!this.#accepts(body.length)) this.#tooLarge++
    else if (isRetained) kept.keepRetained(topic, body, position)
    else if (this.policy === 'latest') kept.keepNewest(topic, body, position)
    else if (this.policy === 'drop') kept.keepIfStarved(topic, body, position, this.#window)
    this.#subscriber.dropped += keptBefore + 1 - kept.size
    this.#sentAtLastDrop = this.#sent
    this.#stall()
  }

  /** Whether a message has room, and no gap, name or queued frame has to go before it. */
  isClearFor(route: Route<RemoteSubscription>, length: number): boolean {
    return (
      this.#offered === this.#told &&
      this.#owed === undefined &&
      this.#outbox.queuedBytes === 0 &&
      admits(this.#window, this.#sent - this.#read, costOfMessage(length)) &&
      this.#accepts(length) &&
      this.#isNamed(route)
    )
  }

  /** For a small message that it is clear for. */
  sendSmall(route: Route<RemoteSubscription>, data: Uint8Array): void {
    this.#outbox.sendSmall(TopicKind.Message, route.id, this.#channel, data)
    this.#countSent(route, data.length, this.#offered++)
  }

  #send(route: Route<RemoteSubscription>, body: Body, number: number, tooLarge: number): void {
    if (number > this.#told) this.#reportGapBefore(number, tooLarge)
    if (!this.#isNamed(route)) this.#name(route)
    this.#sendFrame(TopicKind.Message, route.id, body)
    this.#countSent(route, body.length, number)
    if (body.lent.length > 0) this.#subscriber.handleLent()
  }

  #countSent(route: Route<RemoteSubscription>, length: number, number: number): void {
    this.#told = number + 1
    this.#sent += costOfMessage(length)
    this.#subscriber.delivered++
    if (this.policy === 'drop') this.#kept.noteSent(route.topic, number)
    if (this.#refusedLength !== undefined && !this.blocked.first) this.#endHoldingUp()
  }

  #isNamed({ id, epoch }: Route<RemoteSubscription>): boolean {
    return epoch === this.#epoch && (this.#named[id >> 3] & (1 << (id & 7))) !== 0
  }

  #name({ topic, id, epoch }: Route<RemoteSubscription>): void {
    if (epoch !== this.#epoch) this.#named.fill(0)
    this.#epoch = epoch
    if (id >> 3 >= this.#named.length) {
      const longer = new Uint8Array(2 * (id >> 3) + 1)
      longer.set(this.#named)
      this.#named = longer
    }
    this.#named[id >> 3] |= 1 << (id & 7)
    this.#sendFrame(TopicKind.Topic, id, new Body([encodeFilter(topic)]))
  }

  #reportGapBefore(number: number, tooLarge: number): void {
    const newlyTooLarge = tooLarge - this.#toldTooLarge
    const counts = { slow: number - this.#told - newlyTooLarge, 'too-large': newlyTooLarge }
    for (const [code, cause] of GAP_CAUSES.entries())
      if (counts[cause] > 0) this.#sendFrame(TopicKind.Gap, code, new Body([u64(counts[cause])]))
    this.#told = number
    this.#toldTooLarge = tooLarge
  }

  #sendFrame(kind: TopicKind, argument: number, body?: Body): void {
    this.#outbox.send(kind, argument, this.#channel, body)
  }

  handleCredit(credit: number): void {
    expect(this.#read + credit <= this.#sent, 'it has given credit for more than it was sent')
    this.#read += credit
    this.#isStalled = false
    if (this.policy === 'wait' && this.#read >= this.#sentAtLastDrop) this.isWaitedFor = true
    this.catchUp()
    this.#feed.handleRoom(this)
  }

  /** There may be room now. It sends what it has kept, or else says what has been missed. */
  catchUp(): void {
    this.endHoldingUpIfRoom()
    if (this.#owed) this.#payOwed((length) => this.#hasRoom(length))
    if (this.policy !== 'latest') this.#sendKept(({ length }) => this.#hasRoom(length))
    else if (this.#kept.size > 0 && this.#hasRoomForRound()) this.#sendKept(() => true)
    if (this.#kept.size === 0) this.#reportGapBefore(this.#offered, this.#tooLarge)
    else if (this.#sent > this.#read) this.#stall()
  }

  /**
   * The newest messages go all together, whatever their size, as a round. Sent one by one, the topics that are
   * published first would be the oldest again before the others had had their turn.
   */
  #hasRoomForRound(): boolean {
    return this.#hasRoom(0) && this.#outbox.queuedBytes < MOST_QUEUED_BYTES
  }

  #sendKept(mayGo: (body: Body) => boolean): void {
    for (let oldest = this.#kept.oldest; oldest && mayGo(oldest.body); oldest = this.#kept.oldest) {
      const { topic, body, number, tooLarge } = oldest
      this.#send(this.#feed.routes.find(topic), body, number, tooLarge)
      this.#kept.remove(topic)
    }
  }

  /** The publisher is closing, and does not wait for the reader. */
  flush(): void {
    const widens = this.policy === 'wait' && this.#isBehind
    const fits = (length: number) =>
      admits(this.#window + MOST_RETAINED_BYTES, this.#sent - this.#read, costOfMessage(length))
    if (widens) this.#sendFrame(TopicKind.Widen, 0)
    if (widens) this.#payOwed(fits)
    this.#keepOwed()
    this.#sendKept(({ length }) => (widens ? fits(length) : this.policy === 'latest'))
    this.#subscriber.dropped += this.#kept.size
    this.#kept.clear()
    this.#reportGapBefore(this.#offered, this.#tooLarge)
    this.#endHoldingUp()
  }

  /** Call `handleRoom` afterwards, once every subscription that ends with it has been closed. */
  close(): void {
    this.stopWaitingFor()
    this.#owed = this.#laterOwed = undefined
    this.#kept.clear()
    this.#feed.routes.remove(this, this.filters)
  }
}
