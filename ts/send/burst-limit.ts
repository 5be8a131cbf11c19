import type { Driver } from '../runtime/driver'

const BYTES_IN_AN_ITERATION = 32 << 20
const CALLS_PER_CHECK = 16

/** A peer that keeps up never slows `trySend`. So after a long burst it says no once, and timers get to fire. */
export class BurstLimit {
  readonly #driver: Driver
  readonly #id: number
  #iteration = -1
  #calls = 0
  #bytesSentBefore: number | undefined

  constructor(driver: Driver, id: number) {
    this.#driver = driver
    this.#id = id
  }

  /** Returns whether this call may send. */
  countCall(): boolean {
    if (this.#iteration !== this.#driver.iterations) {
      this.#iteration = this.#driver.iterations
      this.#calls = 0
      this.#bytesSentBefore = undefined
    }
    this.#calls++
    if (this.#calls % CALLS_PER_CHECK !== 0) return true
    const bytesSent = this.#driver.core.connections.bytesSent(this.#id)
    this.#bytesSentBefore ??= bytesSent
    if (!this.#driver.shouldYield() || bytesSent - this.#bytesSentBefore < BYTES_IN_AN_ITERATION) return true
    this.#bytesSentBefore = bytesSent
    return false
  }
}
