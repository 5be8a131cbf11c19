// Timers for deadlines. After this thread or process has paused, Node fires timers before it reads the network, and a
// program's own delay would look like its peer's.
import { afterAnyTime, type Cancel, nextIteration, now } from './timers'

/** The most time that a late timer gives to the reading of what came during the pause. */
const LONGEST_LOOK_MS = 100
/** A pause uses up one part at most, so the peer has the other parts in which to answer. */
const PARTS = 4
/** Reading the clock costs a third as much as handling a small message. */
const LONGEST_STRIDE = 32
/** A stride that takes longer than this is not doubled. */
const QUICK_STRIDE_MS = 0.1

/** All that the rules of calls and topics know of time. */
export interface Clock {
  now(): number
  /** Calls `action` once the time has passed, and what arrived in that time has been handled. */
  after(ms: number, action: () => void): Cancel
}

function realClock(keepsAlive: boolean): Clock {
  function after(ms: number, action: () => void): Cancel {
    const due = now() + ms
    let isCancelled = false
    const look = () => {
      if (!isCancelled) cancel = afterAnyTime(Math.min(now() - due, LONGEST_LOOK_MS), action, keepsAlive)
    }
    let cancel = afterAnyTime(ms, () => nextIteration(look), keepsAlive)
    return () => {
      isCancelled = true
      cancel()
    }
  }
  return { now, after }
}

/** Its timers keep the process alive. */
export const CLOCK = realClock(true)
/** Its timers keep no process alive. Whatever waits for one of them does. */
export const UNREF_CLOCK = realClock(false)

/** Like `clock.after`, but time in which this thread did not run counts for at most a quarter of `ms`. */
export function afterRunning(clock: Clock, ms: number, action: () => void): Cancel {
  const wait = (parts: number): Cancel =>
    clock.after(ms / PARTS, () => {
      if (parts > 1) cancel = wait(parts - 1)
      else action()
    })
  let cancel = wait(PARTS)
  return () => cancel()
}

/** Reads a clock at each step of a slow loop, and only now and then in a quick one. */
export class ClockSampler {
  readonly #now: () => number
  readonly #longestStride: number
  #stride = 1
  #stepsLeft = 1
  #lastTime = 0

  constructor(now: () => number, longestStride = LONGEST_STRIDE) {
    this.#now = now
    this.#longestStride = longestStride
  }

  /** Counts a step, and returns whether the loop should call `read` at this step. */
  step(): boolean {
    return --this.#stepsLeft <= 0
  }

  /** Until this is called, `step` goes on returning true. */
  read(): number {
    const time = this.#now()
    this.#stride = time - this.#lastTime < QUICK_STRIDE_MS ? Math.min(2 * this.#stride, this.#longestStride) : 1
    this.#stepsLeft = this.#stride
    this.#lastTime = time
    return time
  }
}
