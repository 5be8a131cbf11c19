// Hands frames to a connection, and keeps account of the frames that wait there.
import { nothing } from '../common/deadline'
import { errorAt, typeError } from '../common/errors'
import { Body, NO_BODY } from './body'
import type { Link } from './link'
import { tagOf } from './wire'

const MOST_QUEUED_FRAMES = 2 ** 21
/** What a queued frame counts for at least, so that a bound on bytes is one on frames too. */
const LEAST_BYTES = 64

/** What `send` returns for a frame that is not queued. It is lower than any ticket. */
export const NO_TICKET = 0

/** Counts some of an outbox's queued bytes. */
export interface Account {
  queuedBytes: number
}

interface QueuedFrame {
  readonly kind: number
  readonly channel: number
  readonly bytes: number
  readonly account: Account | undefined
  /** Only if it is held. */
  body: Body | undefined
}

export class Outbox {
  queuedBytes = 0
  /** Called whenever queued frames have left, with what was queued before. */
  onProgress: (queuedBefore: number) => void = nothing
  readonly #link: Link
  readonly #fail: (reason: Error) => void
  /** By ticket. */
  readonly #queued = new Map<number, QueuedFrame>()
  readonly #bytesByChannel = new Map<number, number>()
  #lastTicket = NO_TICKET
  #lentBodies = 0
  #state: 'open' | 'finishing' | 'closed' = 'open'

  /** `fail` must not call back at once. */
  constructor(link: Link, fail: (reason: Error) => void) {
    this.#link = link
    this.#fail = fail
  }

  queuedBytesOn(channel: number): number {
    return this.queuedBytes === 0 ? 0 : (this.#bytesByChannel.get(channel) ?? 0)
  }

  /** Whether somebody's memory is waiting to be sent. */
  get holdsLent(): boolean {
    return this.#lentBodies > 0
  }

  /** How many of the queued frames are of these kinds. */
  count(...kinds: number[]): number {
    return [...this.#queued.values()].filter(({ kind }) => kinds.includes(kind)).length
  }

  /** Returns the frame's ticket, or `NO_TICKET`. While the frame is queued, it counts for `account`. */
  send(kind: number, argument: number, channel: number, body: Body = NO_BODY, account?: Account): number {
    if (this.#state !== 'open') return NO_TICKET
    if (body.lent.length > 0 && !body.isIntact) return this.#stop(detached())
    const tag = tagOf(kind, argument, channel)
    const isPackable = !body.isLarge && this.queuedBytesOn(channel) === 0
    const isPacked = isPackable ? this.#link.tryPack(tag, body.parts.length === 1 ? body.parts[0] : body.parts) : false
    const hasLeft = isPacked ? true : this.#link.send(channel, tag, ++this.#lastTicket, body)
    if (hasLeft) return NO_TICKET
    const frame = { kind, channel, bytes: Math.max(body.length, LEAST_BYTES), account, body: undefined }
    this.#queued.set(this.#lastTicket, frame)
    this.#tally(frame, frame.bytes)
    if (body.lent.length > 0 && body.isLarge) this.keep(this.#lastTicket, body)
    if (this.#queued.size > MOST_QUEUED_FRAMES)
      this.#stop(errorAt(this.#link.remoteAddress, 'ENOMEM', `${MOST_QUEUED_FRAMES} frames are waiting for the peer`))
    return this.#lastTicket
  }

  /** As `send`, for borrowed bytes that are not large. They need a `Body` only if they cannot be packed. */
  sendSmall(kind: number, argument: number, channel: number, data: Uint8Array): void {
    const isClear = this.#state === 'open' && this.queuedBytes === 0
    const isPacked = isClear ? this.#link.tryPack(tagOf(kind, argument, channel), data) : false
    if (!isPacked) this.send(kind, argument, channel, Body.borrowing([data]))
  }

  #tally({ channel, account }: QueuedFrame, change: number): void {
    const onChannel = this.queuedBytesOn(channel) + change
    if (onChannel > 0) this.#bytesByChannel.set(channel, onChannel)
    else this.#bytesByChannel.delete(channel)
    this.queuedBytes += change
    if (account) account.queuedBytes += change
  }

  /** Holds a frame's body for as long as the frame is queued. */
  keep(ticket: number, body: Body): void {
    const frame = this.#queued.get(ticket)
    if (!frame || frame.body) return
    body.hold()
    frame.body = body
    if (body.lent.length > 0) this.#lentBodies++
  }

  /** The body that was kept for a frame, if the frame has not wholly left. */
  unsent(ticket: number): Body | undefined {
    const frame = this.#queued.get(ticket)
    return frame && this.#link.firstUnsent(frame.channel) <= ticket ? frame.body : undefined
  }

  /** Withdraws what waits on a channel. The frames from the ticket that it returns will never arrive. It may be Infinity. */
  withdraw(channel: number): number {
    return this.queuedBytesOn(channel) === 0 ? Infinity : this.#link.withdraw(channel)
  }

  /** These frames have left or been withdrawn, and their memory is no longer used. */
  handleSent(tickets: readonly number[]): void {
    const queuedBefore = this.queuedBytes
    for (const ticket of tickets) this.#forget(ticket)
    if (this.#state === 'open') this.onProgress(queuedBefore)
    else this.#closeIfFinished()
  }

  #forget(ticket: number): void {
    const frame = this.#queued.get(ticket)
    if (!frame) return
    this.#queued.delete(ticket)
    this.#tally(frame, -frame.bytes)
    if (frame.body?.lent.length) this.#lentBodies--
    frame.body?.release()
  }

  /** Takes no more frames, and closes the link after the frames that wait. */
  finish(): void {
    if (this.#state === 'open') this.#state = 'finishing'
    this.#closeIfFinished()
  }

  #closeIfFinished(): void {
    if (this.#state !== 'finishing' || this.#queued.size > 0) return
    this.#state = 'closed'
    this.#link.close()
  }

  /** The link has closed. It lets go of the queued frames after `inspect`, which can still see them. */
  handleClose(inspect: () => void): void {
    this.#state = 'closed'
    inspect()
    for (const ticket of this.#queued.keys()) this.#forget(ticket)
  }

  #stop(reason: Error): number {
    this.#state = 'closed'
    this.#fail(reason)
    return NO_TICKET
  }
}

export function detached(): TypeError {
  return typeError('a lent view was detached or resized before it had been released')
}
