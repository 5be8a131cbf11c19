// One subscription at its publisher: its window, what it has been told of topics, and what it has missed.
import { Heap, type HeapItem } from '../common/heap'
import type { Cancel } from '../common/timers'
import { Body } from '../frames/body'
import type { Clock } from '../frames/link'
import type { Multiplexer } from '../frames/multiplexer'
import { expect, u64 } from '../frames/wire'
import type { Route, Routes } from './routes'
import type { Topic, TopicFilter } from './types'
import { admits, costOfMessage, encodeFilter, type SlowPolicy, TopicKind } from './wire'

/** A subscriber chooses its windows, so what it can make the publisher queue, and keep as latest, is bounded here. */
export const MOST_HELD_BYTES = 64 << 20

/** A publish that waits for room. */
export interface WaitingPublish extends HeapItem {
  readonly topic: Topic
  readonly body: Body
  /** The subscription in whose heap it is. Only the oldest of each topic is in one. */
  blocker: RemoteSubscription | undefined
  /** It must not call back. */
  done(error: Error | undefined): void
}

/** What all of a publisher's subscriptions share. */
export interface Feed {
  readonly routes: Routes<RemoteSubscription>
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
  keptBytes: number
  /** It has been sent lent memory, for which a publish waits. */
  handleLent(): void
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
  readonly blocked = new Heap<WaitingPublish>()
  /** Whether publishes wait for it. */
  isWaitedFor: boolean
  readonly #feed: Feed
  readonly #subscriber: SubscriberAccount
  readonly #channel: number
  readonly #policy: SlowPolicy
  readonly #window: number
  /** The cost of what has been sent, and of what has been reported read. */
  #sent: number
  #read = 0
  /** Each matching message has a number. Those below `#told` have been sent or reported missing. */
  #offered = 0
  #told = 0
  /** A 'wait' subscription that has timed out has caught up once it has read this much. */
  #sentAtLastDrop = 0
  #isStalled = false
  #cancelSlowTimer: Cancel | undefined
  /** The newest message of each topic that had no room, oldest first. */
  readonly #kept = new Map<Topic, { body: Body; number: number }>()
  #keptBytes = 0
  /** A bit for each topic id that it has been told. */
  #named = new Uint8Array(0)
  #epoch = 0

  constructor(feed: Feed, subscriber: SubscriberAccount, terms: SubscriptionTerms) {
    this.#feed = feed
    this.#subscriber = subscriber
    this.filters = terms.filters
    this.#channel = terms.channel
    this.#policy = terms.policy
    this.#window = terms.window
    this.#sent = terms.unread
    this.isWaitedFor = terms.policy === 'wait'
  }

  /** What has left and is known to be holding it up. */
  get stalledBytes(): number {
    const queued = this.#subscriber.multiplexer.writer.queuedBytesOn(this.#channel)
    return this.#isStalled ? Math.max(0, this.#sent - this.#read - queued) : 0
  }

  #accepts(length: number): boolean {
    return length <= this.#subscriber.multiplexer.peerMaxBytes
  }

  #hasRoom(length: number, window = this.#window): boolean {
    const { writer } = this.#subscriber.multiplexer
    const isBackedUp = writer.queuedBytes >= MOST_HELD_BYTES && writer.queuedBytesOn(this.#channel) > 0
    return !isBackedUp && admits(window, this.#sent - this.#read, costOfMessage(length))
  }

  /** Whether a publish with this place in the order of calls has to wait for it. */
  holdsUp(length: number, order: number): boolean {
    if (!this.isWaitedFor || !this.#accepts(length)) return false
    const first = this.blocked.first
    return (first !== undefined && first.order < order) || !this.#hasRoom(length)
  }

  /** A publish is waiting for it, or has been turned away. */
  handleHoldingUp(): void {
    const { clock, slowTimeoutMs } = this.#feed
    this.#stall()
    if (slowTimeoutMs !== Infinity) this.#cancelSlowTimer ??= clock.after(slowTimeoutMs, () => this.#stopWaitingFor())
  }

  #stopWaitingFor(): void {
    this.stopSlowTimer()
    this.isWaitedFor = false
    this.#sentAtLastDrop = this.#sent
    this.#feed.handleRoom(this)
  }

  stopSlowTimer(): void {
    this.#cancelSlowTimer?.()
    this.#cancelSlowTimer = undefined
  }

  #stall(): void {
    if (this.#isStalled) return
    this.#isStalled = true
    this.#sendFrame(TopicKind.Stalled, 0)
  }

  /**
   * Sends a message, or keeps or drops it if there is no room. If it is waited for, the publish has found room already,
   * and its other subscriptions must not take that away.
   */
  offer(route: Route<RemoteSubscription>, body: Body): void {
    const number = this.#offered++
    if (!this.#accepts(body.length)) this.#drop()
    else if (this.isWaitedFor || (this.#kept.size === 0 && this.#hasRoom(body.length))) this.#send(route, body, number)
    else if (this.#policy === 'latest') this.#keep(route.topic, body, number)
    else this.#drop()
  }

  #drop(): void {
    this.#subscriber.dropped++
    this.#sentAtLastDrop = this.#sent
    this.#stall()
  }

  #keep(topic: Topic, body: Body, number: number): void {
    if (this.#kept.has(topic)) {
      this.#forgetKept(topic)
      this.#drop()
    }
    const cost = costOfMessage(body.length)
    if (!admits(this.#window, this.#keptBytes, cost) || !admits(MOST_HELD_BYTES, this.#subscriber.keptBytes, cost)) {
      this.#drop()
      return
    }
    body.hold()
    this.#kept.set(topic, { body, number })
    this.#keptBytes += cost
    this.#subscriber.keptBytes += cost
    this.#stall()
  }

  #forgetKept(topic: Topic): void {
    const { body } = this.#kept.get(topic) as { body: Body }
    this.#kept.delete(topic)
    this.#keptBytes -= costOfMessage(body.length)
    this.#subscriber.keptBytes -= costOfMessage(body.length)
    body.release()
  }

  #send(route: Route<RemoteSubscription>, body: Body, number: number): void {
    if (number > this.#told) this.#reportGapBefore(number)
    if (route.epoch !== this.#epoch || (this.#named[route.id >> 3] & (1 << (route.id & 7))) === 0) this.#name(route)
    this.#sendFrame(TopicKind.Message, route.id, body)
    this.#told = number + 1
    this.#sent += costOfMessage(body.length)
    this.#subscriber.delivered++
    if (body.lent.length > 0) this.#subscriber.handleLent()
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

  #reportGapBefore(number: number): void {
    if (number > this.#told) this.#sendFrame(TopicKind.Gap, 0, new Body([u64(number - this.#told)]))
    this.#told = number
  }

  #sendFrame(kind: TopicKind, argument: number, body?: Body): void {
    this.#subscriber.multiplexer.writer.send(kind, argument, this.#channel, body)
  }

  handleCredit(credit: number): void {
    expect(this.#read + credit <= this.#sent, 'it has given credit for more than it was sent')
    this.#read += credit
    this.#isStalled = false
    if (credit > 0 || this.#read === this.#sent) this.stopSlowTimer()
    if (this.#policy === 'wait' && this.#read >= this.#sentAtLastDrop) this.isWaitedFor = true
    this.#sendKept(this.#window)
    if (this.#kept.size > 0) this.#stall()
    else this.#reportGapBefore(this.#offered)
    this.#feed.handleRoom(this)
  }

  /** Some of what was queued for its subscriber has left, after there had been too much. */
  handleDrain(): void {
    const first = this.blocked.first
    if (first && this.#hasRoom(first.body.length)) this.stopSlowTimer()
    this.#sendKept(this.#window)
    this.#feed.handleRoom(this)
  }

  #sendKept(window: number): void {
    for (const [topic, { body, number }] of this.#kept) {
      if (!this.#hasRoom(body.length, window)) return
      this.#send(this.#feed.routes.find(topic), body, number)
      this.#forgetKept(topic)
    }
  }

  /** The publisher is closing, and cannot wait for the reader. */
  flush(): void {
    this.#sendKept(2 * this.#window)
    this.#subscriber.dropped += this.#kept.size
    this.#forgetAllKept()
    this.#reportGapBefore(this.#offered)
  }

  #forgetAllKept(): void {
    for (const topic of this.#kept.keys()) this.#forgetKept(topic)
  }

  /** Call `handleRoom` afterwards, once every subscription that ends with it has been closed. */
  close(): void {
    this.stopSlowTimer()
    this.#forgetAllKept()
    this.isWaitedFor = false
    this.#feed.routes.remove(this, this.filters)
  }
}
