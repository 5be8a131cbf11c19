// One subscription at its subscriber: hands out what its publishers have sent, and lets them take turns.

import type { Clock } from '../common/clock'
import { Queue } from '../common/queue'
import type { Address } from '../common/types'
import { type Delivery, isGap } from './deliveries'
import { Inflow, type QueueTerms } from './inflow'
import type { Gap, Publication, Topic } from './types'

/** The user's side. `handleMessage`, `handleGap` and `handleEnd` run user code, which may call back. */
export interface QueueConsumer {
  /** Whether messages that no reader waits for go to `handleMessage`. */
  readonly isFlowing: boolean
  handleMessage(data: Buffer, topic: Topic, publisher: Address): void
  handleGap(gap: Gap): void
  handleEnd(): void
  /** For each step of a loop over the queue: whether the loop must let the event loop run. */
  isOverdue(): boolean
  /** Has `dispatch` called in the event loop's next iteration. */
  dispatchSoon(): void
}

/** Takes the next message, or undefined at the end. */
export type Reader = (publication: Publication | undefined) => void

export class SubscriptionQueue {
  readonly terms: QueueTerms
  readonly #consumer: QueueConsumer
  readonly #clock: Clock
  readonly #inflows = new WeakMap<object, Inflow>()
  /** The inflows that have something unread. Each hands out one delivery in its turn, so a busy one starves no other. */
  readonly #turns = new Queue<Inflow>()
  readonly #readers = new Queue<Reader>()
  #isDispatching = false
  #state: 'open' | 'ending' | 'ended' = 'open'

  constructor(terms: QueueTerms, consumer: QueueConsumer, clock: Clock) {
    this.terms = terms
    this.#consumer = consumer
    this.#clock = clock
  }

  /** `source` stands for a publisher. */
  inflowFrom(source: object): Inflow {
    const inflow = this.#inflows.get(source) ?? new Inflow(this.terms, this.#clock)
    this.#inflows.set(source, inflow)
    return inflow
  }

  handleMessage(inflow: Inflow, data: Buffer, topic: Topic): void {
    // Under 'latest', a newer message may be right behind this one.
    const isNext = this.#turns.size === 0 && !inflow.latest
    if (isNext && this.#readers.size === 0 && this.#consumer.isFlowing) {
      inflow.noteMessageRead(data)
      this.#consumer.handleMessage(data, topic, inflow.publisher)
      return
    }
    const isAwaited = isNext && this.#readers.size > 0
    const wasEmpty = inflow.deliveries.size === 0
    inflow.push(data, topic, isAwaited)
    if (wasEmpty) this.#turns.push(inflow)
    if (isAwaited) this.dispatch()
    else if (inflow.latest && this.#hasDemand) this.#consumer.dispatchSoon()
  }

  get #hasDemand(): boolean {
    return this.#readers.size > 0 || this.#consumer.isFlowing
  }

  /** A lost connection is told of in the next iteration, so that no user code runs while the peers are being changed. */
  handleGap(inflow: Inflow, gap: Omit<Gap, 'publisher'>): void {
    const isNext = this.#turns.size === 0
    if (inflow.deliveries.size === 0) this.#turns.push(inflow)
    inflow.deliveries.pushGap({ ...gap, publisher: inflow.publisher })
    if (!isNext) return
    // With no demand, a reader that has just been given a message has yet to run.
    if (this.#hasDemand && gap.cause !== 'disconnected') this.dispatch()
    else this.#consumer.dispatchSoon()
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
    const turns = this.#turns
    let hasResolvedReader = false
    for (let inflow = turns.first?.value; inflow; inflow = turns.first?.value) {
      const { deliveries } = inflow
      const hasReader = this.#readers.size > 0
      const isWanted = hasReader || (!isInCall && this.#consumer.isFlowing)
      if (isWanted && !isUrgent && deliveries.size + turns.size > 2 && this.#consumer.isOverdue()) break
      if (isWanted) deliveries.prepareRead()
      const next = deliveries.first as Delivery
      if (isGap(next) ? hasResolvedReader && !hasReader : !isWanted) break
      deliveries.shift()
      if (deliveries.size === 0) turns.shift()
      else if (turns.size > 1) turns.push(turns.shift() as Inflow)
      if (isGap(next)) this.#giveGap(inflow, next)
      else this.#giveMessage(inflow, next)
      hasResolvedReader ||= hasReader && !isGap(next)
    }
    this.#isDispatching = false
    const next = turns.first?.value.deliveries.first
    if (next && (isGap(next) || this.#hasDemand)) this.#consumer.dispatchSoon()
    if (!next && this.#state !== 'open') this.#finish(hasResolvedReader)
  }

  #giveGap(inflow: Inflow, gap: Gap): void {
    inflow.noteGapRead(gap)
    this.#consumer.handleGap(gap)
  }

  #giveMessage(inflow: Inflow, publication: Publication): void {
    const { data, topic, publisher } = publication
    const [reader, gap] = [this.#readers.shift(), inflow.noteMessageRead(data)]
    if (reader) reader(gap ? { topic, data, publisher, gap } : publication)
    else this.#consumer.handleMessage(data, topic, publisher)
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
    for (const { deliveries } of this.#turns.drain()) deliveries.clear()
    this.end()
    for (const reader of this.#readers.drain()) reader(undefined)
  }
}
