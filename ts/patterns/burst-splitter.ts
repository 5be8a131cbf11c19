// Frames that arrive together are answered together, in one system call. But if all of a client's calls travel as one burst, each end
// idles while the other works. So the first half of a long burst's answers leaves early, and the two ends overlap.
import { now } from '../common/timers'

/** Half a burst that takes less than this is not worth a system call of its own. */
const SHORTEST_HALF_MS = 0.02

export class BurstSplitter {
  /** Since the last answer. */
  #arrivals = 0
  #answersToHalf = 0
  #beganAt = 0

  noteArrival(): void {
    if (++this.#arrivals === 2) this.#beganAt = now()
  }

  /** Returns whether what has been packed should leave now. */
  noteAnswer(): boolean {
    if (this.#arrivals > 0) this.#answersToHalf = this.#arrivals >> 1
    this.#arrivals = 0
    return this.#answersToHalf > 0 && --this.#answersToHalf === 0 && now() - this.#beganAt > SHORTEST_HALF_MS
  }
}
