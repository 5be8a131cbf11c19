// A publisher's connection to one subscriber: keeps its subscriptions, and passes its credit on to them.

import { Body } from '../channels/body'
import type { Link } from '../channels/link'
import { type FrameHandler, Multiplexer } from '../channels/multiplexer'
import { CONNECTION, expect, readU64, u32, u64 } from '../channels/wire'
import { errorAt, type WeftError } from '../common/errors'
import type { KeptTotals } from './kept-messages'
import { type Feed, MOST_QUEUED_BYTES, RemoteSubscription, type SubscriberAccount } from './remote-subscription'
import { LONG_HOLD_MS, SubscriberWatch, type WatchedSubscriber } from './subscriber-watch'
import type { TopicFilter } from './types'
import {
  decodeFilters,
  encodeFilter,
  MAX_FILTERS,
  MAX_SUBSCRIPTIONS,
  MAX_WINDOW,
  SLOW_POLICIES,
  TopicKind,
} from './wire'

/** Hears what one subscriber does. */
export interface SubscriberObserver {
  /** It is called last, so it may publish. */
  handleFilters(change: 'subscribe' | 'unsubscribe', filters: readonly TopicFilter[]): void
  /** The subscriber has held the publisher up for `LONG_HOLD_MS`, and is still waited for. */
  handleLongHold(): void
  /** The subscriber lives, but has been disconnected with messages still to be delivered. */
  handleGivenUp(error: WeftError): void
}

export class PublisherSession implements FrameHandler, SubscriberAccount, WatchedSubscriber {
  readonly multiplexer: Multiplexer
  delivered = 0
  dropped = 0
  readonly kept: KeptTotals = { bytes: 0, messages: 0, missedTopics: 0 }
  readonly #feed: Feed
  readonly #observer: SubscriberObserver
  readonly #subscriptions = new Map<number, RemoteSubscription>()
  /** The subscriptions that have turned a publish away, each with the time at which it did, oldest first. */
  readonly #full = new Map<RemoteSubscription, number>()
  readonly #watch: SubscriberWatch
  #filterCount = 0
  #hasListed = false
  #state: 'open' | 'finishing' | 'closed' = 'open'

  constructor(link: Link, feed: Feed, observer: SubscriberObserver) {
    this.multiplexer = new Multiplexer(link, this)
    this.#feed = feed
    this.#observer = observer
    this.#watch = new SubscriberWatch(feed.clock, link, this)
    this.multiplexer.open(0, [u32(feed.slowTimeoutMs < 2 ** 32 - 1 ? Math.ceil(feed.slowTimeoutMs) : 0)])
    this.multiplexer.outbox.onProgress = (queuedBefore) => this.#handleShorterBacklog(queuedBefore)
  }

  #handleShorterBacklog(queuedBefore: number): void {
    if (queuedBefore < MOST_QUEUED_BYTES) return
    // What has been kept goes first, as waiting publishes could take all the room every time.
    for (const subscription of this.#subscriptions.values()) subscription.catchUp()
    for (const subscription of this.#subscriptions.values()) this.#feed.handleRoom(subscription)
  }

  handleRefusal(subscription: RemoteSubscription): void {
    if (!this.#full.has(subscription)) this.#full.set(subscription, this.#feed.clock.now())
    this.#watch.handleRefusal()
    this.#watch.start()
  }

  handleNotFull(subscription: RemoteSubscription): void {
    this.#full.delete(subscription)
  }

  handleLent(): void {
    this.#watch.start()
  }

  get isAwaited(): boolean {
    return this.#full.size > 0 || this.#isAwaitingLink
  }

  get isBlocking(): boolean {
    return this.#isAwaitingLink || [...this.#full.keys()].some(({ blocked }) => blocked.first !== undefined)
  }

  /** Frames that are on their way cannot be dropped, so this wait can be ended only with the connection. */
  get #isAwaitingLink(): boolean {
    return this.#state === 'finishing' || this.multiplexer.outbox.holdsLent
  }

  get fullSince(): number {
    return this.#full.values().next().value ?? Infinity
  }

  /** A close gives a subscriber 10 s at least. That is all for one that has asked never to be waited for. */
  get patienceMs(): number {
    const { slowTimeoutMs } = this.#feed
    if (this.#state === 'open') return slowTimeoutMs
    const wantsAll = [...this.#subscriptions.values()].some(({ policy }) => policy === 'wait')
    return Math.max(LONG_HOLD_MS, wantsAll ? slowTimeoutMs : 0)
  }

  handleLongHold(): void {
    this.#observer.handleLongHold()
  }

  handleStuck(): void {
    if (this.#isAwaitingLink) {
      const why = `the subscriber has taken nothing for ${this.patienceMs} ms, and has been disconnected`
      const error = errorAt(this.multiplexer.link.remoteAddress, 'ETIMEDOUT', why)
      this.#observer.handleGivenUp(error)
      this.multiplexer.destroy(error)
      return
    }
    const full = [...this.#full.keys()]
    for (const subscription of full) subscription.stopWaitingFor()
    for (const subscription of full) this.#feed.handleRoom(subscription)
  }

  /** What is held here for it, and what it is known to have left unread. */
  get queuedBytes(): number {
    let bytes = this.multiplexer.outbox.queuedBytes + this.kept.bytes
    for (const subscription of this.#subscriptions.values()) bytes += subscription.stalledBytes
    return bytes
  }

  /** Sends what is left, and closes. */
  finish(isFeedOver: boolean): void {
    const { outbox } = this.multiplexer
    if (this.#state !== 'open') return
    this.#state = 'finishing'
    for (const subscription of this.#subscriptions.values()) subscription.flush()
    if (isFeedOver) outbox.send(TopicKind.End, 0, CONNECTION)
    outbox.finish()
    this.#watch.start()
  }

  maxBytesOf(): undefined {
    return undefined
  }

  handleOpen(): void {}

  handleFrame(kind: number, argument: number, channel: number, body: Buffer): void {
    if (this.#state !== 'open') return
    const subscription = this.#subscriptions.get(channel)
    if (kind === TopicKind.Subscribe && !subscription) this.#subscribe(argument, channel, body)
    else if (kind === TopicKind.Credit && subscription) this.#handleCredit(subscription, body)
    else if (kind === TopicKind.Unsubscribe && subscription) this.#unsubscribe(subscription, channel)
    else if (kind === TopicKind.List && channel === CONNECTION && !this.#hasListed) this.#listRetained()
    else expect(false, 'a frame does not suit its channel')
  }

  /** A subscriber may ask only once, which bounds what it can have queued this way. */
  #listRetained(): void {
    const { outbox } = this.multiplexer
    this.#hasListed = true
    for (const { topic, data } of this.#feed.retained.all())
      outbox.send(TopicKind.Listed, 0, CONNECTION, new Body([u64(data.length), encodeFilter(topic)]))
    outbox.send(TopicKind.Listed, 0, CONNECTION)
  }

  #handleCredit(subscription: RemoteSubscription, body: Buffer): void {
    // Messages from an earlier connection may be among those that the subscriber has skipped.
    const [credit, skipped] = [readU64(body), Math.min(readU64(body, 8), this.delivered)]
    this.delivered -= skipped
    this.dropped += skipped
    if (credit > 0) this.#watch.handleRead()
    subscription.handleCredit(credit)
  }

  #subscribe(policyCode: number, channel: number, body: Buffer): void {
    const [policy, window, unread] = [SLOW_POLICIES[policyCode], readU64(body), readU64(body, 8)]
    expect(channel !== CONNECTION && channel <= MAX_SUBSCRIPTIONS, 'a subscription is past the limit')
    expect(policy && window >= 1 && window <= MAX_WINDOW && unread < 2 ** 40, 'SUBSCRIBE is malformed')
    const filters = decodeFilters(body.subarray(16), MAX_FILTERS - this.#filterCount)
    const subscription = new RemoteSubscription(this.#feed, this, { channel, filters, policy, window, unread })
    this.#subscriptions.set(channel, subscription)
    this.#filterCount += filters.length
    this.#feed.routes.add(subscription, filters)
    this.multiplexer.outbox.send(TopicKind.Subscribed, 0, channel)
    subscription.start()
    this.#observer.handleFilters('subscribe', filters)
  }

  #unsubscribe(subscription: RemoteSubscription, channel: number): void {
    const { outbox } = this.multiplexer
    this.#subscriptions.delete(channel)
    this.#filterCount -= subscription.filters.length
    outbox.withdraw(channel)
    outbox.send(TopicKind.Unsubscribed, 0, channel)
    this.#remove([subscription])
  }

  handleClose(): void {
    const subscriptions = [...this.#subscriptions.values()]
    this.#state = 'closed'
    this.#watch.stop()
    this.#subscriptions.clear()
    this.#remove(subscriptions)
  }

  #remove(subscriptions: RemoteSubscription[]): void {
    for (const subscription of subscriptions) subscription.close()
    for (const subscription of subscriptions) this.#feed.handleRoom(subscription)
    for (const { filters } of subscriptions) this.#observer.handleFilters('unsubscribe', filters)
  }
}
