// What one publisher gives one subscription, across connections: its unread messages and gaps, and the credit for them.
import { expect } from '../channels/wire'
import type { Clock } from '../common/clock'
import type { Address } from '../common/types'
import { Deliveries, LatestDeliveries } from './deliveries'
import { ReadReporter } from './read-reporter'
import type { Gap, Publication, Topic, TopicFilter } from './types'
import { admits, costOfMessage, MOST_RETAINED_BYTES, type SlowPolicy } from './wire'

export interface QueueTerms {
  readonly filters: readonly TopicFilter[]
  readonly policy: SlowPolicy
  /** Each publisher has a window of this size. */
  readonly window: number
}

/** The subscription's channel on one connection. */
export interface InflowChannel {
  readonly publisher: Address
  /** The publisher's, or 0 if it has none. */
  readonly slowTimeoutMs: number
  sendCredit(credit: number, skipped: number): void
  /** As `Multiplexer.unshared`. */
  unshared(data: Buffer): Buffer
}

function merge(earlier: Gap | undefined, later: Gap): Gap {
  const { publisher } = later
  if (!earlier) return { ...later }
  if (earlier.count === undefined || later.count === undefined) return { cause: 'disconnected', publisher }
  return {
    cause: earlier.cause === 'slow' ? later.cause : earlier.cause,
    count: earlier.count + later.count,
    publisher,
  }
}

export class Inflow {
  readonly deliveries: Deliveries
  /** A 'latest' subscription gives credit as messages arrive, and not as they are read, so that it has the newest at hand. */
  readonly latest: LatestDeliveries | undefined
  /** Set by the first `attach`. */
  publisher!: Address
  /** Whether the publisher has ever confirmed the subscription, so that a lost connection is a gap. */
  wasSubscribed = false
  /** The user has left the publisher out. If it comes back, there is a gap to tell of. */
  isGapDue = false
  readonly #terms: QueueTerms
  readonly #clock: Clock
  #window: number
  /** What has been missed since the last message that was read. */
  #missed: Gap | undefined
  #channel: InflowChannel | undefined
  #reporter: ReadReporter | undefined

  constructor(terms: QueueTerms, clock: Clock) {
    this.#terms = terms
    this.#clock = clock
    this.#window = terms.window
    this.latest = terms.policy === 'latest' ? new LatestDeliveries(clock, terms.window) : undefined
    this.deliveries = this.latest ?? new Deliveries()
  }

  /** The cost of the messages that the publisher has yet to get credit for, by being read. */
  get unread(): number {
    return this.latest ? 0 : this.deliveries.bytes
  }

  attach(channel: InflowChannel): void {
    const { window } = this.#terms
    let skippedBefore = this.latest?.skipped ?? 0
    this.publisher = channel.publisher
    this.#channel = channel
    this.#window = window
    this.#reporter = new ReadReporter(this.#clock, { window, slowTimeoutMs: channel.slowTimeoutMs }, (credit) => {
      const skipped = this.latest?.skipped ?? 0
      channel.sendCredit(credit, skipped - skippedBefore)
      skippedBefore = skipped
    })
  }

  detach(): void {
    this.#channel = this.#reporter = undefined
  }

  /** The publisher is closing, and sends the retained messages that have had no room. */
  widen(): void {
    this.#window = this.#terms.window + MOST_RETAINED_BYTES
  }

  handleStalled(): void {
    this.#reporter?.handleStalled(this.unread > 0)
  }

  /** A message that is not read at once gets memory of its own. */
  push(data: Buffer, topic: Topic, isReadAtOnce: boolean): void {
    const cost = costOfMessage(data.length)
    expect(admits(this.#window, this.unread, cost), 'it has overrun a subscription')
    const kept = isReadAtOnce ? data : (this.#channel?.unshared(data) ?? data)
    this.deliveries.pushMessage({ topic, data: kept, publisher: this.publisher })
    if (this.latest) this.#reporter?.noteRead(cost)
  }

  noteGapRead(gap: Gap): void {
    this.#missed = merge(this.#missed, gap)
  }

  /** Returns what was missed before this message. */
  noteMessageRead({ length }: Publication['data']): Gap | undefined {
    const gap = this.#missed
    this.#missed = undefined
    if (!this.latest) this.#reporter?.noteRead(costOfMessage(length))
    return gap
  }
}
