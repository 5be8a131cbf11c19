// One subscription at its subscriber, across connections: holds messages and gaps in order, and reports what is read.

import { expect } from '../channels/wire'
import type { Clock } from '../common/clock'
import { Queue } from '../common/queue'
import { Deliveries, type Delivery, isGap, LatestDeliveries } from './deliveries'
import { ReadReporter } from './read-reporter'
import type { Gap, Publication, Topic, TopicFilter } from './types'
import { admits, costOfMessage, type SlowPolicy } from './wire'

/** The user's side. `handleMessage`, `handleGap` and `handleEnd` run user code, which may call back. */
export interface QueueConsumer {
  /** Whether messages that no reader waits for go to `handleMessage`. */
  readonly isFlowing: boolean
  handleMessage(data: Buffer, topic: Topic): void
  handleGap(gap: Gap): void
  handleEnd(): void
  /** For each step of a loop over the queue: whether the loop must let the event loop run. */
  isOverdue(): boolean
  /** Has `dispatch` called in the event loop's next iteration. */
  dispatchSoon(): void
}

/** Takes the next message, or undefined at the end. */
export type Reader = (publication: Publication | undefined) => void

export interface QueueTerms {
  readonly filters: readonly TopicFilter[]
  readonly policy: SlowPolicy
  readonly window: number
}

/** The subscription's channel on one connection. */
export interface QueueChannel {
  /** The publisher's, or 0 if it has none. */
  readonly slowTimeoutMs: number
  sendCredit(credit: number, skipped: number): void
  /** As `Multiplexer.unshared`. */
  unshared(data: Buffer): Buffer
}

function merge(earlier: Gap | undefined, later: Gap): Gap {
  if (!earlier) return { ...later }
  if (earlier.count === undefined || later.count === undefined) return { cause: 'disconnected' }
  return { cause: earlier.cause === 'slow' ? later.cause : earlier.cause, count: earlier.count + later.count }
}

export class SubscriptionQueue {
  readonly terms: QueueTerms
  readonly #consumer: QueueConsumer
  readonly #clock: Clock
  readonly #deliveries: Deliveries
  /** A 'latest' subscription gives credit as messages arrive, and not as they are read, so that it has the newest at hand. */
  readonly #latest: LatestDeliveries | undefined
  readonly #readers = new Queue<Reader>()
  /** What has been missed since the last message that was read. */
  #missed: Gap | undefined
  #channel: QueueChannel | undefined
  #reporter: ReadReporter | undefined
  #isDispatching = false
  #state: 'open' | 'ending' | 'ended' = 'open'

  constructor(terms: QueueTerms, consumer: QueueConsumer, clock: Clock) {
    this.terms = terms
    this.#consumer = consumer
    this.#clock = clock
    this.#latest = terms.policy === 'latest' ? new LatestDeliveries(clock, terms.window) : undefined
    this.#deliveries = this.#latest ?? new Deliveries()
  }

  /** The cost of the messages that the publisher has yet to get credit for, by being read. */
  get unread(): number {
    return this.#latest ? 0 : this.#deliveries.bytes
  }

  attach(channel: QueueChannel): void {
    let skippedBefore = this.#latest?.skipped ?? 0
    this.#channel = channel
    this.#reporter = new ReadReporter(
      this.#clock,
      { ...this.terms, slowTimeoutMs: channel.slowTimeoutMs },
      (credit) => {
        const skipped = this.#latest?.skipped ?? 0
        channel.sendCredit(credit, skipped - skippedBefore)
        skippedBefore = skipped
      },
    )
  }

  detach(): void {
    this.#channel = this.#reporter = undefined
  }

  handleMessage(data: Buffer, topic: Topic): void {
    const cost = costOfMessage(data.length)
    // Under 'latest', a newer message may be right behind this one.
    const isNext = this.#deliveries.size === 0 && !this.#latest
    if (isNext && this.#readers.size === 0 && this.#consumer.isFlowing) {
      this.#missed = undefined
      this.#reporter?.noteRead(cost)
      this.#consumer.handleMessage(data, topic)
      return
    }
    expect(admits(this.terms.window, this.unread, cost), 'it has overrun a subscription')
    const isAwaited = isNext && this.#readers.size > 0
    this.#deliveries.pushMessage({ topic, data: isAwaited ? data : (this.#channel?.unshared(data) ?? data) })
    if (isAwaited) this.dispatch()
    if (!this.#latest) return
    this.#reporter?.noteRead(cost)
    if (this.#hasDemand) this.#consumer.dispatchSoon()
  }

  get #hasDemand(): boolean {
    return this.#readers.size > 0 || this.#consumer.isFlowing
  }

  handleGap(gap: Gap): void {
    this.#deliveries.pushGap(gap)
    if (this.#deliveries.size > 1) return
    // With no demand, a reader that has just been given a message has yet to run.
    if (this.#hasDemand) this.dispatch()
    else this.#consumer.dispatchSoon()
  }

  handleStalled(): void {
    this.#reporter?.handleStalled(this.unread > 0)
  }

  /** Returns the function that withdraws the reader, if it has to wait. An urgent read never yields to the event loop. */
  read(reader: Reader, isUrgent = false): (() => void) | undefined {
    const entry = this.#readers.push(reader)
    this.dispatch(true, isUrgent)
    return entry.isQueued ? () => this.#readers.remove(entry) : undefined
  }

  /** Hands out what there is demand for. Inside a user's call, `isInCall` keeps 'message' listeners for later. */
  dispatch(isInCall = false, isUrgent = false): void {
    if (this.#isDispatching) return
    this.#isDispatching = true
    const deliveries = this.#deliveries
    let hasResolvedReader = false
    while (deliveries.size > 0) {
      const hasReader = this.#readers.size > 0
      const isWanted = hasReader || (!isInCall && this.#consumer.isFlowing)
      if (isWanted && !isUrgent && deliveries.size > 1 && this.#consumer.isOverdue()) break
      if (isWanted) deliveries.prepareRead()
      const next = deliveries.first as Delivery
      if (isGap(next) ? hasResolvedReader && !hasReader : !isWanted) break
      deliveries.shift()
      if (isGap(next)) this.#giveGap(next)
      else this.#giveMessage(next)
      hasResolvedReader ||= hasReader && !isGap(next)
    }
    this.#isDispatching = false
    const next = deliveries.first
    if (next && (isGap(next) || this.#hasDemand)) this.#consumer.dispatchSoon()
    if (!next && this.#state !== 'open') this.#finish(hasResolvedReader)
  }

  #giveGap(gap: Gap): void {
    this.#missed = merge(this.#missed, gap)
    this.#consumer.handleGap(gap)
  }

  #giveMessage(publication: Publication): void {
    const { data, topic } = publication
    const [reader, gap] = [this.#readers.shift(), this.#missed]
    this.#missed = undefined
    if (!this.#latest) this.#reporter?.noteRead(costOfMessage(data.length))
    if (reader) reader(gap ? { topic, data, gap } : publication)
    else this.#consumer.handleMessage(data, topic)
  }

  #finish(mustWaitForReader: boolean): void {
    for (const reader of this.#readers.drain()) reader(undefined)
    if (this.#state === 'ended') return
    if (mustWaitForReader) {
      this.#consumer.dispatchSoon()
      return
    }
    this.#state = 'ended'
    this.#consumer.handleEnd()
  }

  /** No more will come. What is unread can still be read. */
  end(): void {
    if (this.#state === 'open') this.#state = 'ending'
    this.#consumer.dispatchSoon()
  }

  /** Drops what is unread, too. */
  close(): void {
    this.#deliveries.clear()
    this.end()
    for (const reader of this.#readers.drain()) reader(undefined)
  }
}
