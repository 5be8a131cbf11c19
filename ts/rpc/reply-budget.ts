// Bounds the replies that one connection can make a server hold. A reply exists once its method has returned, so it is the
// starting of methods that waits. A claim is the right to make one reply, or one item of a stream.
import type { Account, Outbox } from '../channels/outbox'
import type { Clock } from '../common/clock'
import { Queue } from '../common/queue'
import type { Cancel } from '../common/timers'

/** While a connection has this much queued, only the methods with less than `METHOD_SHARE` queued may start. */
const MOST_QUEUED_BYTES = 256 << 20
const METHOD_SHARE = 1 << 20
/** At first, the claims of one method may be expected to bring this much. */
const FIRST_ALLOWANCE = 64 << 20
/** Calls may be waiting for each other. So the allowance doubles this often while calls wait and the method has nothing queued. */
const GROWTH_INTERVAL_MS = 50
/** For replies of a known size it passes `MOST_QUEUED_BYTES` only after so many intervals in which no claim has ended. */
const STUCK_INTERVALS = 100
const UNKNOWN_REPLY_BYTES = 2 << 20

/** What a method's replies have lately been like, on all connections. */
export class ReplySize {
  expected = UNKNOWN_REPLY_BYTES
  isKnown = false

  note(bytes: number): void {
    this.expected = this.isKnown ? Math.max(bytes, (this.expected >>> 3) * 7) : bytes
    this.isKnown = true
  }
}

/** A budget of one method on one connection: for its first replies, or for the later items of its streams. */
export class ReplyBudget implements Account {
  queuedBytes = 0
  readonly #outbox: Outbox
  readonly #clock: Clock
  readonly #size: ReplySize
  readonly #account: Account
  #forLaterItems: ReplyBudget | undefined
  readonly #line = new Queue<() => void>()
  #claims = 0
  #allowance = FIRST_ALLOWANCE
  #stuckIntervals = 0
  #cancelGrowth: Cancel | undefined

  constructor(outbox: Outbox, clock: Clock, size: ReplySize, account?: Account) {
    this.#outbox = outbox
    this.#clock = clock
    this.#size = size
    this.#account = account ?? this
  }

  /** Calls that wait behind a concurrency limit hold their claims. In one budget, they would starve the stream that they wait for. */
  get forLaterItems(): ReplyBudget {
    if (this.#account !== this) return this
    this.#forLaterItems ??= new ReplyBudget(this.#outbox, this.#clock, this.#size, this)
    return this.#forLaterItems
  }

  /** Returns whether the caller has a claim now. */
  tryClaim(): boolean {
    return this.#line.size === 0 && this.#claimIfRoom()
  }

  /** `handleClaim` must run no user code. Returns the function that leaves the line. */
  waitForClaim(handleClaim: () => void): Cancel {
    const entry = this.#line.push(handleClaim)
    this.#cancelGrowth ??= this.#clock.after(GROWTH_INTERVAL_MS, this.#grow)
    return () => this.#line.remove(entry)
  }

  release(): void {
    this.#claims--
    this.#stuckIntervals = 0
    if (this.#line.size > 0) this.serveLine()
  }

  /** Call it whenever queued frames have left. */
  serveLine(): void {
    this.#forLaterItems?.serveLine()
    while (this.#line.size > 0 && this.#claimIfRoom()) this.#line.shift()?.()
  }

  #claimIfRoom(): boolean {
    const isBackedUp = this.#outbox.queuedBytes >= MOST_QUEUED_BYTES && this.#account.queuedBytes >= METHOD_SHARE
    if (isBackedUp) this.#allowance = FIRST_ALLOWANCE
    if (isBackedUp || this.#claims * this.#size.expected >= this.#allowance) return false
    this.#claims++
    return true
  }

  readonly #grow = (): void => {
    const isModest = !this.#size.isKnown || this.#allowance < MOST_QUEUED_BYTES
    if (
      this.#account.queuedBytes === 0 &&
      this.#line.size > 0 &&
      (isModest || ++this.#stuckIntervals === STUCK_INTERVALS)
    ) {
      this.#allowance *= 2
      this.#stuckIntervals = 0
    }
    this.serveLine()
    this.#cancelGrowth = this.#line.size > 0 ? this.#clock.after(GROWTH_INTERVAL_MS, this.#grow) : undefined
  }
}
