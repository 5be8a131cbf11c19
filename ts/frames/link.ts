import type { Cancel } from '../common/timers'
import type { Address } from '../common/types'

/** All that the rules of calls and topics know of a connection. No call on it throws or calls back at once. */
export interface Link {
  readonly remoteAddress: Address
  /** Copies a message if there is room. Returns whether it did. */
  trySend(parts: Uint8Array[], tag: number): boolean
  /** Waits for room. `done` is called when the parts are no longer used, whether they were sent or not. */
  send(parts: Uint8Array[], tag: number, done: () => void): void
  sendZeroCopy(parts: Uint8Array[], tag: number, done: () => void): void
  /** Whether more has arrived than the message that is being handled. */
  readonly hasUnread: boolean
  /** It has no rail, and waits to be resumed. */
  readonly isInOutage: boolean
  /** What is sent in this run of JavaScript is to leave together. */
  cork(): void
  /** Whether `sendZeroCopy` would leave this view uncopied. */
  isRegion(view: Uint8Array): boolean
  /** Memory for a large frame, with anything in it. */
  allocate(length: number): Buffer
  /** Runs `action` after what has arrived meanwhile has been handled. */
  soon(action: () => void): void
  /** Hands over no more messages until the promises that have been settled have run. */
  yieldToPromises(): void
  /** Delivers what has been sent, and closes. */
  close(): void
  destroy(reason: Error): void
}

/** All that they know of time. */
export interface Clock {
  now(): number
  after(ms: number, action: () => void): Cancel
}
