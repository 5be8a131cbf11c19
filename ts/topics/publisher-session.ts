// A publisher's connection to one subscriber: keeps its subscriptions, and passes its credit on to them.
import { errorAt } from '../common/errors'
import type { Cancel } from '../common/timers'
import type { Link } from '../frames/link'
import { type FrameHandler, Multiplexer } from '../frames/multiplexer'
import { CONNECTION, expect, readU64 } from '../frames/wire'
import { type Feed, MOST_HELD_BYTES, RemoteSubscription, type SubscriberAccount } from './remote-subscription'
import type { TopicFilter } from './types'
import { decodeFilters, MAX_FILTERS, MAX_SUBSCRIPTIONS, MAX_WINDOW, SLOW_POLICIES, TopicKind } from './wire'

/** It is called last, so it may publish. */
export type FilterObserver = (change: 'subscribe' | 'unsubscribe', filters: readonly TopicFilter[]) => void

export class PublisherSession implements FrameHandler, SubscriberAccount {
  readonly multiplexer: Multiplexer
  delivered = 0
  dropped = 0
  keptBytes = 0
  readonly #feed: Feed
  readonly #observer: FilterObserver
  readonly #subscriptions = new Map<number, RemoteSubscription>()
  #filterCount = 0
  #isFinishing = false
  #cancelLentTimer: Cancel | undefined

  constructor(link: Link, feed: Feed, observer: FilterObserver) {
    this.multiplexer = new Multiplexer(link, this)
    this.#feed = feed
    this.#observer = observer
    this.multiplexer.open(0)
    this.multiplexer.writer.onProgress = (queuedBefore) => {
      if (queuedBefore < MOST_HELD_BYTES) return
      for (const subscription of this.#subscriptions.values()) subscription.handleDrain()
    }
  }

  /** Lent memory cannot be dropped once it is on its way, so a subscriber that takes none of it loses its connection. */
  handleLent(): void {
    const [{ clock, slowTimeoutMs }, { writer, link }] = [this.#feed, this.multiplexer]
    if (this.#cancelLentTimer || slowTimeoutMs === Infinity || !writer.holdsLent) return
    const { waitsEnded } = writer
    this.#cancelLentTimer = clock.after(slowTimeoutMs, () => {
      this.#cancelLentTimer = undefined
      if (!writer.holdsLent || writer.waitsEnded > waitsEnded) return this.handleLent()
      const why = `the subscriber has taken nothing for ${slowTimeoutMs} ms, and a zero-copy publish waits for it`
      this.multiplexer.destroy(errorAt(link.remoteAddress, 'ETIMEDOUT', why))
    })
  }

  /** What is held here for it, and what it is known to have left unread. */
  get queuedBytes(): number {
    let bytes = this.multiplexer.writer.queuedBytes + this.keptBytes
    for (const subscription of this.#subscriptions.values()) bytes += subscription.stalledBytes
    return bytes
  }

  /** Sends what is left, and closes. */
  finish(isFeedOver: boolean): void {
    const { writer } = this.multiplexer
    this.#isFinishing = true
    for (const subscription of this.#subscriptions.values()) subscription.flush()
    if (isFeedOver) writer.send(TopicKind.End, 0, CONNECTION)
    writer.finish()
  }

  maxBytesOf(): undefined {
    return undefined
  }

  handleOpen(): void {}

  handleFrame(kind: number, argument: number, channel: number, body: Buffer): void {
    if (this.#isFinishing) return
    const subscription = this.#subscriptions.get(channel)
    if (kind === TopicKind.Subscribe && !subscription) this.#subscribe(argument, channel, body)
    else if (kind === TopicKind.Credit && subscription) subscription.handleCredit(readU64(body))
    else if (kind === TopicKind.Unsubscribe && subscription) this.#unsubscribe(subscription, channel)
    else expect(false, 'a frame does not suit its channel')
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
    this.multiplexer.writer.send(TopicKind.Subscribed, 0, channel)
    this.#observer('subscribe', filters)
  }

  #unsubscribe(subscription: RemoteSubscription, channel: number): void {
    const { writer } = this.multiplexer
    this.#subscriptions.delete(channel)
    this.#filterCount -= subscription.filters.length
    writer.discard(channel)
    writer.send(TopicKind.Unsubscribed, 0, channel)
    this.#remove([subscription])
  }

  handleClose(): void {
    const subscriptions = [...this.#subscriptions.values()]
    this.#cancelLentTimer?.()
    this.#subscriptions.clear()
    this.#remove(subscriptions)
  }

  #remove(subscriptions: RemoteSubscription[]): void {
    for (const subscription of subscriptions) subscription.close()
    for (const subscription of subscriptions) this.#feed.handleRoom(subscription)
    for (const { filters } of subscriptions) this.#observer('unsubscribe', filters)
  }
}
