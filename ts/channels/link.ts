import type { Address } from '../common/types'
import type { Body, Stager } from './body'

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
  readonly stager: Stager
  /** Whether the peer reads staged bytes where they lie. */
  readonly sharesMemory: boolean
  /** Copies a small frame into the open page, if that has room. The frame overtakes any frame that waits. */
  tryPack(tag: number, data: Uint8Array | Uint8Array[]): boolean
  /**
   * Returns whether the frame has left. Otherwise its ticket comes to `Outbox.handleSent`, unless the link closes first.
   * Until then a large body with lent parts must be held. Any other body has been copied.
   */
  send(channel: number, tag: number, ticket: number, body: Body): boolean
  /** The frames of a channel from this ticket on have not wholly left. It may be Infinity. */
  firstUnsent(channel: number): number
  /** Withdraws the frames that have not wholly left on a channel. Returns what `firstUnsent` would have. */
  withdraw(channel: number): number
  /** Nothing more can be sent. The messages that have arrived are still handed over, and then the link closes. */
  readonly hasEnded: boolean
  /** Brings `hasEnded` up to date, in case this process has been paused. */
  checkEnded(): void
  /** Whether more has arrived than the message that is being handled. */
  readonly hasUnread: boolean
  /** When the message that is being handled reached this host, on the clock of the rules. Only calls have this. */
  readonly arrivedAt: number
  /** It has no rail, and waits to be resumed. */
  readonly isInOutage: boolean
  measureProgress(): LinkProgress
  /** What is sent in this run of JavaScript is to leave together. */
  cork(): void
  /** Runs `action` after what has arrived meanwhile has been handled. */
  soon(action: () => void): void
  /** For each step of a loop that runs user code. Returns a promise to wait for, if the loop has run too long. */
  pause(): Promise<void> | undefined
  /** While it is paused it hands over no frames, and so its peer's frames wait at the peer. */
  setPaused(isPaused: boolean): void
  /** Delivers what has been sent, for as long as the peer lives, and closes. */
  close(): void
  destroy(reason: Error): void
}
