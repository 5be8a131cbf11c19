// A subscription's unread messages, in order, with the gaps between them.
import type { Clock } from '../common/clock'
import { Queue } from '../common/queue'
import type { Gap, Publication, Topic } from './types'
import { admits, costOfMessage, MOST_KEPT_BYTES, MOST_KEPT_TOPICS } from './wire'

/** A 'latest' reader is slow once it has had messages waiting for this long without a break. */
const SLOW_MS = 100
/** A reader that is not slow yet may be this far behind, beyond its queue. */
const MOST_BURST_BYTES = 64 << 20

export type Delivery = Publication | Gap

export function isGap(delivery: Delivery): delivery is Gap {
  return 'cause' in delivery
}

export class Deliveries {
  /** The cost of the messages. */
  bytes = 0
  protected readonly entries = new Queue<Delivery>()

  get size(): number {
    return this.entries.size
  }

  get first(): Delivery | undefined {
    return this.entries.first?.value
  }

  pushMessage(publication: Publication): void {
    this.bytes += costOfMessage(publication.data.length)
    this.entries.push(publication)
  }

  /** It joins an earlier gap of its cause if no message is between them, so that gaps never outnumber messages by much. */
  pushGap(gap: Gap): void {
    for (let entry = this.entries.last; entry && isGap(entry.value); entry = entry.previous) {
      const earlier = entry.value
      if (earlier.count === undefined) return
      if (earlier.cause !== gap.cause) continue
      earlier.count += gap.count ?? 0
      return
    }
    this.entries.push(gap)
  }

  /** Call it when a reader is about to look at `first`. */
  prepareRead(): void {}

  shift(): void {
    const first = this.entries.shift()
    if (first && !isGap(first)) this.bytes -= costOfMessage(first.data.length)
  }

  clear(): void {
    this.entries.clear()
    this.bytes = 0
  }
}

/**
 * For 'latest'. A slow reader is shown rounds: the newest message of each topic that has one waiting, in their order. A
 * round is read to its end whatever comes meanwhile, or the first topics would take every turn.
 */
export class LatestDeliveries extends Deliveries {
  /** How many messages it has dropped as outdated. */
  skipped = 0
  readonly #clock: Clock
  readonly #window: number
  #waitingSince = 0
  /** The messages of the round that are unread. */
  #roundLeft = 0
  #skippedBeforeRound = 0
  #wasSlowInLastRound = false
  /** Outdated messages are also skipped at this size, so that memory is bounded while nobody reads. */
  #fullAt: number

  constructor(clock: Clock, window: number) {
    super()
    this.#clock = clock
    this.#window = this.#fullAt = window
  }

  get #isSlow(): boolean {
    const hasSkipped = this.#wasSlowInLastRound || this.skipped > this.#skippedBeforeRound
    return hasSkipped || this.#clock.now() - this.#waitingSince > SLOW_MS
  }

  /** It grows with what is left, so that the time spent on skipping stays in proportion. */
  get #nextFullAt(): number {
    return this.bytes + Math.max(this.#window, this.bytes / 8)
  }

  override pushMessage(publication: Publication): void {
    if (this.bytes === 0) this.#waitingSince = this.#clock.now()
    super.pushMessage(publication)
    if (this.bytes > this.#fullAt && (this.#isSlow || this.bytes > this.#fullAt + MOST_BURST_BYTES))
      this.#skipOutdated()
  }

  override prepareRead(): void {
    if (this.#roundLeft > 0 || this.bytes === 0 || !this.#isSlow) return
    this.#roundLeft = this.#skipOutdated()
    this.#wasSlowInLastRound = this.skipped > this.#skippedBeforeRound
    this.#skippedBeforeRound = this.skipped
  }

  override shift(): void {
    if (this.#roundLeft > 0 && !isGap(this.first as Delivery)) this.#roundLeft--
    super.shift()
    this.#fullAt = Math.min(this.#fullAt, this.#nextFullAt)
  }

  /** Returns how many messages it has kept for the next round. */
  #skipOutdated(): number {
    const all = [...this.entries.drain()]
    const messages = all.filter((delivery): delivery is Publication => !isGap(delivery))
    const newest = newestOf(messages.slice(this.#roundLeft))
    let roundLeft = this.#roundLeft
    this.bytes = 0
    for (const delivery of all) {
      if (isGap(delivery)) {
        this.pushGap(delivery)
      } else if (roundLeft-- > 0 || newest.get(delivery.topic) === delivery) {
        super.pushMessage(delivery)
      } else {
        this.skipped++
        this.pushGap({ cause: 'slow', count: 1, publisher: delivery.publisher })
      }
    }
    this.#fullAt = this.#nextFullAt
    return newest.size
  }
}

/** Past the bounds, the topics that have been quiet for longest are left out. */
function newestOf(messages: Publication[]): Map<Topic, Publication> {
  const newest = new Map<Topic, Publication>()
  let bytes = 0
  for (const message of messages.reverse()) {
    if (newest.has(message.topic)) continue
    const cost = costOfMessage(message.data.length)
    if (newest.size === MOST_KEPT_TOPICS || !admits(MOST_KEPT_BYTES, bytes, cost)) break
    newest.set(message.topic, message)
    bytes += cost
  }
  return newest
}
