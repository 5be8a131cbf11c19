// Bounds the memory that the requests of one connection's running calls take. At the bound, further calls wait to start.
import { Queue } from '../common/queue'
import type { Cancel } from '../common/timers'

/** The bound is this, or so many requests of the largest size, whichever is more. */
const LEAST_BOUND = 256 << 20
const LARGEST_REQUESTS = 4
/** A method whose calls hold less than this may always start one more, so that no method shuts out another. */
const METHOD_SHARE = 1 << 20

export interface WaitingCall {
  /** The call is first in its line, and there is room. This must run no user code, and may come more than once. */
  handleRoom(): void
}

export class RequestBudget {
  readonly bound: number
  #held = 0
  readonly #heldByMethod: number[]
  /** By method, the calls that wait. No line is empty. */
  readonly #lines = new Map<number, Queue<WaitingCall>>()

  constructor(methods: number, maxBytes: number) {
    this.bound = Math.max(LEAST_BOUND, LARGEST_REQUESTS * maxBytes)
    this.#heldByMethod = new Array(methods).fill(0)
  }

  #hasRoomFor(methodId: number): boolean {
    return this.#held < this.bound || this.#heldByMethod[methodId] < METHOD_SHARE
  }

  admits(methodId: number, call: WaitingCall): boolean {
    const first = this.#lines.size === 0 ? undefined : this.#lines.get(methodId)?.first?.value
    return (first === undefined || first === call) && this.#hasRoomFor(methodId)
  }

  /** Returns the function that leaves the line. */
  joinLine(methodId: number, call: WaitingCall): Cancel {
    const line = this.#lines.get(methodId) ?? new Queue()
    const entry = line.push(call)
    this.#lines.set(methodId, line)
    return () => {
      line.remove(entry)
      if (line.size === 0) this.#lines.delete(methodId)
      this.#serveLines()
    }
  }

  add(methodId: number, bytes: number): void {
    this.#held += bytes
    this.#heldByMethod[methodId] += bytes
    if (bytes < 0 && this.#lines.size > 0) this.#serveLines()
  }

  #serveLines(): void {
    for (const [methodId, line] of this.#lines) if (this.#hasRoomFor(methodId)) line.first?.value.handleRoom()
  }
}
