// Decides when a wait for one tag, behind a window that other tags have filled, can never end.
import { after, type Cancel, now } from '../common/timers'

/** How long the window must stand still when no other reader has been seen. */
const ALONE_MS = 250
/** And at least how long when one has: it may be busy with its last message. */
const WITH_READER_MS = 5000
/** It gets this many times its longest pause so far. */
const PAUSES = 4
/** Stands for a call that takes any tag. */
export const ANY_TAG = -1

export class DeadlockWatch {
  /** Counts the messages that have been read or passed over. */
  readonly #progress: () => number
  /** Whether a tagged call waits behind a full window, and no other call or listener is reading. */
  readonly #isStuck: () => boolean
  readonly #hasUnread: (tag: number) => boolean
  readonly #onDeadlock: () => void
  /** Calls that got a message, less those that have been made since: readers that have yet to come back. */
  #readersAway = 0
  #lastTagRead: number | undefined
  #longestPauseMs = 0
  #cancel: Cancel | undefined

  constructor(
    progress: () => number,
    isStuck: () => boolean,
    hasUnread: (tag: number) => boolean,
    onDeadlock: () => void,
  ) {
    this.#progress = progress
    this.#isStuck = isStuck
    this.#hasUnread = hasUnread
    this.#onDeadlock = onDeadlock
  }

  handleCall(): void {
    if (this.#readersAway > 0) this.#readersAway--
  }

  handleRead(tag: number): void {
    this.#readersAway++
    this.#lastTagRead = tag
  }

  get #limitMs(): number {
    const tag = this.#lastTagRead
    const hasReader = this.#readersAway > 0 || tag === ANY_TAG || (tag !== undefined && this.#hasUnread(tag))
    return hasReader ? Math.max(WITH_READER_MS, PAUSES * this.#longestPauseMs) : ALONE_MS
  }

  /** Call this whenever it may have become stuck. */
  start(): void {
    if (!this.#cancel && this.#isStuck()) this.#check(this.#progress(), now())
  }

  #check(seen: number, since: number): void {
    const look = () => {
      this.#cancel = undefined
      const stillMs = now() - since
      if (this.#progress() !== seen) {
        this.#longestPauseMs = Math.max(this.#longestPauseMs, stillMs)
        this.start()
      } else if (this.#isStuck()) {
        if (stillMs >= this.#limitMs) this.#onDeadlock()
        else this.#check(seen, since)
      }
    }
    this.#cancel = after(ALONE_MS, look, false)
  }

  stop(): void {
    this.#cancel?.()
    this.#cancel = undefined
  }
}
