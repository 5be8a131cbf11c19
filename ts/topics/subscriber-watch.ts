// Watches a subscriber for as long as its publisher waits for it, and tells a slow one from one that is stuck.

import type { Link } from '../channels/link'
import type { Clock } from '../common/clock'
import type { Cancel } from '../common/timers'

/** A subscriber that has held its publisher up for this long is named in a warning. */
export const LONG_HOLD_MS = 10_000
const LONGEST_CHECK_MS = 250

export interface WatchedSubscriber {
  /** Whether it has no room for a publish that it has turned away, or lent memory or a close waits for it. */
  readonly isAwaited: boolean
  /** Whether something waits for it at this moment. A subscriber that is full holds nobody up while nothing is published. */
  readonly isBlocking: boolean
  /** Since when its longest-full subscription has turned a publish away, or Infinity. */
  readonly fullSince: number
  /** How long it may stand still before `handleStuck`. */
  readonly patienceMs: number
  /** Called once for each time that it holds the publisher up for `LONG_HOLD_MS`. */
  handleLongHold(): void
  handleStuck(): void
}

export class SubscriberWatch {
  readonly #clock: Clock
  readonly #link: Link
  readonly #subscriber: WatchedSubscriber
  #cancelTimer: Cancel | undefined
  #reports = 0
  #seen = -1
  /** Checks are counted and not timed, so a pause of this thread counts as one. */
  #stillMs = 0
  #isLongHold = false
  #hasRefused = false

  constructor(clock: Clock, link: Link, subscriber: WatchedSubscriber) {
    this.#clock = clock
    this.#link = link
    this.#subscriber = subscriber
  }

  /** The subscriber has said that it has read something. */
  handleRead(): void {
    this.#reports++
  }

  /** The subscriber has turned a publish away. */
  handleRefusal(): void {
    this.#hasRefused = true
  }

  /** Call it whenever the publisher begins to wait. It stops by itself. */
  start(): void {
    if (this.#cancelTimer) return
    const intervalMs = Math.min(LONGEST_CHECK_MS, this.#subscriber.patienceMs / 4)
    this.#cancelTimer = this.#clock.after(intervalMs, () => this.#check(intervalMs))
  }

  stop(): void {
    this.#cancelTimer?.()
    this.#cancelTimer = undefined
    this.#seen = -1
    this.#isLongHold = false
  }

  #check(intervalMs: number): void {
    const subscriber = this.#subscriber
    this.#cancelTimer = undefined
    if (!subscriber.isAwaited) {
      this.stop()
      return
    }
    const { count, msToNoticeOutage } = this.#link.measureProgress()
    this.#stillMs = count + this.#reports === this.#seen ? this.#stillMs + intervalMs : 0
    this.#seen = count + this.#reports
    const wasLongHold = this.#isLongHold
    const isLong = Math.max(this.#stillMs, this.#clock.now() - subscriber.fullSince) >= LONG_HOLD_MS
    this.#isLongHold = isLong && (wasLongHold || this.#hasRefused || subscriber.isBlocking)
    this.#hasRefused = false
    this.start()
    if (this.#stillMs >= Math.max(subscriber.patienceMs, msToNoticeOutage)) subscriber.handleStuck()
    else if (this.#isLongHold && !wasLongHold) subscriber.handleLongHold()
  }
}
