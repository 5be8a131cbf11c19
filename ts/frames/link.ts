import type { Address } from '../common/types'

/** Tells a link that is slow from one that is stuck. */
export interface LinkProgress {
  /** It is larger than at the last look if anything has moved either way, or if the link waits to be resumed. */
  count: number
  /** How long a link that can resume may stand still before its outage is noticed. */
  msToNoticeOutage: number
}

/** All that the rules of calls and topics know of a connection. No call on it throws or calls back at once. */
export interface Link {
  readonly remoteAddress: Address
  /** Copies a message if there is room. Returns whether it did. */
  trySend(parts: Uint8Array[], tag: number): boolean
  /** Waits for room. `done` is called when the parts are no longer used, whether they were sent or not. */
  send(parts: Uint8Array[], tag: number, done: () => void): void
  sendZeroCopy(parts: Uint8Array[], tag: number, done: () => void): void
  /** Nothing more can be sent. The messages that have arrived are still handed over, and then the link closes. */
  readonly hasEnded: boolean
  /** Brings `hasEnded` up to date, in case this process has been paused. */
  checkEnded(): void
  /** Whether more has arrived than the message that is being handled. */
  readonly hasUnread: boolean
  /** It has no rail, and waits to be resumed. */
  readonly isInOutage: boolean
  measureProgress(): LinkProgress
  /** What is sent in this run of JavaScript is to leave together. */
  cork(): void
  /** Whether `sendZeroCopy` would leave this view uncopied. */
  isRegion(view: Uint8Array): boolean
  /** Memory for a large frame, with anything in it. */
  allocate(length: number): Buffer
  /** Runs `action` after what has arrived meanwhile has been handled. */
  soon(action: () => void): void
  /** For each step of a loop that runs user code. Returns a promise to wait for, if the loop has run too long. */
  pause(): Promise<void> | undefined
  /** Hands over no more messages until the promises that have been settled have run. */
  yieldToPromises(): void
  /** Delivers what has been sent, for as long as the peer lives, and closes. */
  close(): void
  destroy(reason: Error): void
}
