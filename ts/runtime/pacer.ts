import { ClockSampler } from '../common/clock'
import { now } from '../common/timers'
import { type Driver, LONGEST_RUN_MS } from './driver'

/** How long a loop that awaits nothing may keep the event loop waiting. Any burst that is over sooner goes through whole. */
export const LONGEST_BURST_MS = 200

/**
 * Keeps one loop from stopping the event loop. A loop of resolved promises, or over a batch of messages, never reaches a
 * timer or the network by itself. The loop calls one of these methods at each step.
 */
export class Pacer {
  readonly #driver: Driver
  readonly #sampler = new ClockSampler(now)
  /** The iteration of the event loop in which the loop last ran, and when it began to. */
  #iteration = -1
  #began = 0
  /** When it was found to be overdue in that iteration, or 0. */
  #overdueSince = 0
  #hasRefused = false
  #nextIteration: Promise<void> | undefined

  constructor(driver: Driver) {
    this.#driver = driver
  }

  /** Whether the loop has had its share of this iteration of the event loop. The caller must then wait for the next. */
  isOverdue(): boolean {
    return this.#sampler.step() && this.#check()
  }

  #check(): boolean {
    const { iterations } = this.#driver
    if (this.#iteration === iterations && this.#overdueSince > 0) return true
    const time = this.#sampler.read()
    if (this.#iteration !== iterations) {
      this.#iteration = iterations
      this.#began = time
      this.#overdueSince = 0
      this.#hasRefused = false
    }
    if (time - this.#began > LONGEST_RUN_MS) this.#overdueSince = time
    return this.#overdueSince > 0
  }

  /** For a loop that can wait. Returns a promise of the event loop's next iteration, if the loop is overdue. */
  pause(): Promise<void> | undefined {
    if (!this.#nextIteration && this.isOverdue()) {
      this.#nextIteration = new Promise((resolve) => {
        this.#driver.soon(() => {
          this.#nextIteration = undefined
          resolve()
        })
      })
    }
    return this.#nextIteration
  }

  /** For a call that cannot wait, but can say no. Returns true once in an iteration, after a long burst. */
  mustRefuse(): boolean {
    if (!this.pause() || this.#hasRefused || !this.#sampler.step()) return false
    this.#hasRefused = this.#sampler.read() - this.#overdueSince > LONGEST_BURST_MS
    return this.#hasRefused
  }
}
