// Tells a publisher how much of one subscription has been read, which gives the publisher room and shows it progress.
import { type Clock, ClockSampler } from '../common/clock'

/** A slow reader can take minutes over a quarter of its queue. Reports this often keep its publisher moving evenly. */
const LONGEST_INTERVAL_MS = 1000

export interface ReportTerms {
  readonly window: number
  /** The publisher's, or 0 if it has none. */
  readonly slowTimeoutMs: number
}

export class ReadReporter {
  readonly #window: number
  readonly #intervalMs: number
  readonly #sampler: ClockSampler
  readonly #sendCredit: (credit: number) => void
  #unreported = 0
  /** When it next reports what has been read, however little that is. */
  #reportAt: number | undefined
  #isPublisherStalled = false

  constructor(clock: Clock, { window, slowTimeoutMs }: ReportTerms, sendCredit: (credit: number) => void) {
    this.#window = window
    this.#intervalMs = Math.min(LONGEST_INTERVAL_MS, slowTimeoutMs / 4 || Infinity)
    // Where a late report would cost messages, the clock is read for every one.
    this.#sampler = new ClockSampler(clock.now, slowTimeoutMs > 0 ? 1 : undefined)
    this.#sendCredit = sendCredit
  }

  noteRead(cost: number): void {
    this.#unreported += cost
    const isDue = this.#isPublisherStalled || 4 * this.#unreported >= this.#window
    if (isDue) this.#report()
    if (this.#sampler.step()) this.#reportIfLate(this.#sampler.read())
  }

  #reportIfLate(time: number): void {
    this.#reportAt ??= time + this.#intervalMs
    if (time < this.#reportAt) return
    this.#reportAt = time + this.#intervalMs
    if (this.#unreported > 0) this.#report()
  }

  handleStalled(hasUnread: boolean): void {
    this.#isPublisherStalled = true
    if (this.#unreported > 0 || !hasUnread) this.#report()
  }

  #report(): void {
    this.#sendCredit(this.#unreported)
    this.#unreported = 0
    this.#isPublisherStalled = false
  }
}
