// One subscription at its subscriber, across connections: holds messages and gaps in order, and reports what is read.
import { Queue, type QueueEntry } from '../common/queue'
import { unshared } from '../frames/body'
import { expect } from '../frames/wire'
import type { Gap, Publication, Topic, TopicFilter } from './types'
import { admits, costOfMessage, type SlowPolicy } from './wire'

/** The user's side. `handleMessage`, `handleGap` and `handleEnd` run user code, which may call back. */
export interface QueueConsumer {
  /** Whether messages that no reader waits for go to `handleMessage`. */
  readonly isFlowing: boolean
  handleMessage(data: Buffer, topic: Topic): void
  handleGap(gap: Gap): void
  handleEnd(): void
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

function merge(earlier: Gap | undefined, later: Gap): Gap {
  if (!earlier) return { ...later }
  if (earlier.count === undefined || later.count === undefined) return { cause: 'disconnected' }
  return { cause: 'slow', count: earlier.count + later.count }
}

export class SubscriptionQueue {
  readonly terms: QueueTerms
  readonly #consumer: QueueConsumer
  readonly #entries = new Queue<Publication | Gap>()
  readonly #readers = new Queue<Reader>()
  /** The newest entry, if it is a gap. Later gaps join it, so that gaps never outnumber messages by much. */
  #lastGap: QueueEntry<Publication | Gap> | undefined
  /** What has been missed since the last message that was read. */
  #missed: Gap | undefined
  #unread = 0
  #unreported = 0
  #isPublisherStalled = false
  #sendCredit: ((credit: number) => void) | undefined
  #isDispatching = false
  #state: 'open' | 'ending' | 'ended' = 'open'

  constructor(terms: QueueTerms, consumer: QueueConsumer) {
    this.terms = terms
    this.#consumer = consumer
  }

  /** Returns the cost of what is unread, which the new connection's publisher must allow for. */
  attach(sendCredit: (credit: number) => void): number {
    this.#sendCredit = sendCredit
    this.#unreported = 0
    this.#isPublisherStalled = false
    return this.#unread
  }

  detach(): void {
    this.#sendCredit = undefined
  }

  handleMessage(data: Buffer, topic: Topic): void {
    const { policy, window } = this.terms
    const cost = costOfMessage(data.length)
    if (this.#entries.size === 0 && this.#readers.size === 0 && this.#consumer.isFlowing) {
      this.#missed = undefined
      this.#noteRead(cost)
      this.#consumer.handleMessage(data, topic)
      return
    }
    expect(admits(policy === 'latest' ? 2 * window : window, this.#unread, cost), 'it has overrun a subscription')
    const isAwaited = this.#entries.size === 0 && this.#readers.size > 0
    this.#unread += cost
    this.#lastGap = undefined
    this.#entries.push({ topic, data: isAwaited ? data : unshared(data) })
    if (isAwaited) this.dispatch()
  }

  handleGap(gap: Gap): void {
    const last = this.#lastGap?.isQueued ? (this.#lastGap.value as Gap) : undefined
    if (last?.cause === 'slow' && gap.cause === 'slow') Object.assign(last, merge(last, gap))
    else if (last?.cause !== 'disconnected') this.#lastGap = this.#entries.push(gap)
    if (this.#entries.size === 1) this.#dispatchNowOrSoon()
  }

  /** A reader that has just been given a message has yet to run. */
  #dispatchNowOrSoon(): void {
    if (this.#readers.size > 0 || this.#consumer.isFlowing) this.dispatch()
    else this.#consumer.dispatchSoon()
  }

  handleStalled(): void {
    this.#isPublisherStalled = true
    if (this.#unreported > 0 || this.#unread === 0) this.#report()
  }

  #noteRead(cost: number): void {
    this.#unreported += cost
    if (this.#isPublisherStalled || 4 * this.#unreported >= this.terms.window) this.#report()
  }

  #report(): void {
    this.#sendCredit?.(this.#unreported)
    this.#unreported = 0
    this.#isPublisherStalled = false
  }

  /** Returns the function that withdraws the reader, if it has to wait. */
  read(reader: Reader): (() => void) | undefined {
    const entry = this.#readers.push(reader)
    this.dispatch(true)
    return entry.isQueued ? () => this.#readers.remove(entry) : undefined
  }

  /** Hands out what there is demand for. Inside a user's call, `isInCall` keeps 'message' listeners for later. */
  dispatch(isInCall = false): void {
    if (this.#isDispatching) return
    this.#isDispatching = true
    let hasResolvedReader = false
    for (let entry = this.#entries.first; entry; entry = this.#entries.first) {
      const { value } = entry
      const hasReader = this.#readers.size > 0
      const mustWait = 'cause' in value ? hasResolvedReader : isInCall || !this.#consumer.isFlowing
      if (mustWait && !hasReader) break
      this.#entries.shift()
      if ('cause' in value) this.#giveGap(value)
      else this.#giveMessage(value)
      hasResolvedReader ||= hasReader && !('cause' in value)
    }
    this.#isDispatching = false
    const next = this.#entries.first?.value
    if (next && ('cause' in next || this.#consumer.isFlowing)) this.#consumer.dispatchSoon()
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
    this.#unread -= costOfMessage(data.length)
    this.#noteRead(costOfMessage(data.length))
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
    this.#entries.clear()
    this.#unread = 0
    this.end()
    for (const reader of this.#readers.drain()) reader(undefined)
  }
}
