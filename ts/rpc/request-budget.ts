// Bounds the memory that the requests of one connection's running calls take. At the bound, further calls wait to start.
//
// The server goes on reading while calls wait here, since the running calls may need credit or items in order to finish. What bounds the
// waiting calls is the client's own tally of the requests that it has under way.
import { Queue } from '../common/queue'
import type { Cancel } from '../common/timers'
import { RequestTally } from './request-tally'

export interface WaitingCall {
  /** The call is first in its line, and there is room. This must run no user code, and may come more than once. */
  handleRoom(): void
}

export class RequestBudget {
  readonly #running: RequestTally
  #waitingBytes = 0
  /** By method, the calls that wait. No line is empty. */
  readonly #lines = new Map<number, Queue<WaitingCall>>()

  constructor(methods: number, maxBytes: number) {
    this.#running = new RequestTally(methods, maxBytes)
  }

  get bound(): number {
    return this.#running.bound
  }

  admits(methodId: number, call: WaitingCall): boolean {
    const first = this.#lines.size === 0 ? undefined : this.#lines.get(methodId)?.first?.value
    return (first === undefined || first === call) && this.#running.hasRoomFor(methodId)
  }

  /** Returns the function that leaves the line, or undefined if far more is waiting than a client should have sent. */
  joinLine(methodId: number, call: WaitingCall, bytes: number): Cancel | undefined {
    if (this.#waitingBytes >= 2 * this.bound) return undefined
    const line = this.#lines.get(methodId) ?? new Queue()
    const entry = line.push(call)
    this.#lines.set(methodId, line)
    this.#waitingBytes += bytes
    return () => {
      line.remove(entry)
      this.#waitingBytes -= bytes
      if (line.size === 0) this.#lines.delete(methodId)
      this.#serveLines()
    }
  }

  /** Changes what a method's running calls hold. */
  add(methodId: number, change: number): void {
    this.#running.add(methodId, change)
    if (change < 0 && this.#lines.size > 0) this.#serveLines()
  }

  #serveLines(): void {
    for (const [methodId, line] of this.#lines) if (this.#running.hasRoomFor(methodId)) line.first?.value.handleRoom()
  }
}
