// Sends frames: in order on each channel, and with the channels taking turns.
import { sizeOf } from '../common/checks'
import { nothing } from '../common/deadline'
import { errorAt, typeError } from '../common/errors'
import { type Deferred, deferred } from '../common/promises'
import { Queue, type QueueEntry } from '../common/queue'
import { type Body, BodyCursor, NO_BODY } from './body'
import type { Link } from './link'
import { FrameKind, MAX_MESSAGE_BYTES, MAX_UNFINISHED_FRAMES, tagOf, u32 } from './wire'

/** A longer frame goes in parts of this size. Uncopied parts are larger, as each costs a completion. */
const PART_BYTES = 256 << 10
/** After this much, arrivals are handled before more is sent. */
const BURST_BYTES = 512 << 10
/** Enough to keep a link busy. More would only wait in front of small frames. */
const MOST_UNCOPIED_BYTES = 2 << 20
const MOST_QUEUED_FRAMES = 2 ** 21
/** What a queued frame counts for at least, so that a bound on bytes is one on frames too. */
const LEAST_BYTES = 64

export interface Frame {
  readonly kind: number
  readonly argument: number
  readonly body: Body
}

const countedBytes = ({ body }: Frame): number => Math.max(body.length, LEAST_BYTES)

/** A channel that has frames waiting. */
class Channel {
  readonly id: number
  readonly frames = new Queue<Frame>()
  bytes = 0
  /** Set from the first frame's BEGIN to its last PART or its ABANDON. */
  cursor: BodyCursor | undefined
  emptied: Deferred<void> | undefined
  #line: Queue<Channel> | undefined
  #place: QueueEntry<Channel> | undefined

  constructor(id: number) {
    this.id = id
  }

  moveTo(line: Queue<Channel> | undefined): void {
    this.#line?.remove(this.#place)
    this.#line = line
    this.#place = line?.push(this)
  }
}

export class FrameWriter {
  queuedBytes = 0
  /** Called whenever a send that had to wait has finished, with what was queued before it. */
  onProgress: (queuedBefore: number) => void = nothing
  readonly #link: Link
  readonly #fail: (reason: Error) => void
  readonly #channels = new Map<number, Channel>()
  readonly #ready = new Queue<Channel>()
  /** Their next frames are large, and too many others are unfinished. */
  readonly #waitingToBegin = new Queue<Channel>()
  #queuedFrames = 0
  #unfinishedFrames = 0
  #uncopiedBytes = 0
  #lentBodies = 0
  /** It waits for room, or has yielded after a burst. */
  #isPaused = false
  #state: 'open' | 'finishing' | 'closed' = 'open'

  /** `fail` must not call back at once. */
  constructor(link: Link, fail: (reason: Error) => void) {
    this.#link = link
    this.#fail = fail
  }

  /** 0 if nothing waits on the channel. */
  queuedBytesOn(channel: number): number {
    return this.#channels.size === 0 ? 0 : (this.#channels.get(channel)?.bytes ?? 0)
  }

  /** The frames on a channel that have not wholly left, oldest first. */
  waitingOn(channel: number): Frame[] {
    return [...(this.#channels.get(channel)?.frames.values() ?? [])]
  }

  /** Resolves when nothing waits on the channel any more. Returns undefined if nothing does now. */
  untilSent(id: number): Promise<void> | undefined {
    const channel = this.#channels.get(id)
    if (channel) channel.emptied ??= deferred()
    return channel?.emptied?.promise
  }

  /** Whether somebody's memory is waiting to be sent. */
  get holdsLent(): boolean {
    return this.#lentBodies > 0
  }

  /** If the frame has to wait, the writer holds its body meanwhile. */
  send(kind: number, argument: number, channel: number, body: Body = NO_BODY): void {
    if (this.#state !== 'open') return
    const mayGoNow = body.length <= PART_BYTES && this.queuedBytesOn(channel) === 0 && !this.#isUncopied(body)
    const isSent = mayGoNow ? this.#link.trySend(body.parts, tagOf(kind, argument, channel)) : false
    if (isSent) return
    this.#enqueue(this.#channelFor(channel), { kind, argument, body })
    if (this.#queuedFrames > MOST_QUEUED_FRAMES)
      this.#stop(errorAt(this.#link.remoteAddress, 'ENOMEM', `${MOST_QUEUED_FRAMES} frames are waiting for the peer`))
    else this.#sendQueued()
  }

  /** Withdraws what waits on a channel. Returns the kinds of the frames that will never arrive. */
  discard(id: number): number[] {
    const channel = this.#channels.size === 0 ? undefined : this.#channels.get(id)
    if (!channel) return []
    const kinds = []
    while (channel.frames.size > 0) kinds.push(this.#dequeue(channel).kind)
    if (channel.cursor) this.#enqueue(channel, { kind: FrameKind.Abandon, argument: 0, body: NO_BODY })
    this.#requeue(channel)
    this.#sendQueued()
    return kinds
  }

  /** Takes no more frames, and closes the link after those that wait. */
  finish(): void {
    if (this.#state !== 'open') return
    this.#state = 'finishing'
    this.#sendQueued()
  }

  /** Sends nothing more. It lets go of the frames that wait after `inspect`, which can still see them. */
  close(inspect: () => void = nothing): void {
    this.#state = 'closed'
    inspect()
    for (const channel of this.#channels.values()) {
      while (channel.frames.size > 0) this.#dequeue(channel)
      this.#requeue(channel)
    }
  }

  #stop(reason: Error): void {
    this.close()
    this.#fail(reason)
  }

  #hold(body: Body): void {
    body.hold()
    if (body.lent.length > 0) this.#lentBodies++
  }

  #release(body: Body): void {
    if (body.lent.length > 0) this.#lentBodies--
    body.release()
  }

  #isUncopied({ lent }: Body): boolean {
    return lent.length > 0 && lent.some((view) => this.#link.isRegion(view))
  }

  #channelFor(id: number): Channel {
    let channel = this.#channels.get(id)
    if (!channel) {
      channel = new Channel(id)
      channel.moveTo(this.#ready)
      this.#channels.set(id, channel)
    }
    return channel
  }

  #enqueue(channel: Channel, frame: Frame): void {
    this.#hold(frame.body)
    channel.frames.push(frame)
    channel.bytes += countedBytes(frame)
    this.queuedBytes += countedBytes(frame)
    this.#queuedFrames++
  }

  #dequeue(channel: Channel): Frame {
    const frame = channel.frames.shift() as Frame
    channel.bytes -= countedBytes(frame)
    this.queuedBytes -= countedBytes(frame)
    this.#queuedFrames--
    this.#release(frame.body)
    return frame
  }

  /** Puts a channel behind the others, or forgets it if it has nothing more. */
  #requeue(channel: Channel): void {
    const hasMore = channel.frames.size > 0
    channel.moveTo(hasMore ? this.#ready : undefined)
    if (hasMore) return
    this.#channels.delete(channel.id)
    channel.emptied?.resolve()
  }

  get #maySend(): boolean {
    if (this.#state === 'closed' || this.#link.hasEnded) return false
    return !this.#isPaused && this.#uncopiedBytes < MOST_UNCOPIED_BYTES
  }

  #sendQueued(): void {
    let burst = 0
    while (this.#maySend) {
      const mayBegin = this.#unfinishedFrames < MAX_UNFINISHED_FRAMES
      const channel = ((mayBegin ? this.#waitingToBegin.first : undefined) ?? this.#ready.first)?.value
      if (!channel) break
      if (burst < BURST_BYTES) {
        burst += this.#takeTurn(channel, mayBegin)
      } else {
        this.#isPaused = true
        this.#link.soon(this.#resume)
      }
    }
    if (this.#state === 'finishing' && this.#channels.size === 0) {
      this.#state = 'closed'
      this.#link.close()
    }
  }

  readonly #resume = (): void => {
    this.#isPaused = false
    this.#handleWaitEnded()
  }

  #handleWaitEnded(): void {
    const queuedBefore = this.queuedBytes
    this.#sendQueued()
    if (this.#state === 'open') this.onProgress(queuedBefore)
  }

  /** Sends a channel's next message. Returns how many bytes that was. */
  #takeTurn(channel: Channel, mayBegin: boolean): number {
    const frame = (channel.frames.first as QueueEntry<Frame>).value
    const { kind, argument, body } = frame
    if (body.length <= PART_BYTES) return this.#sendWhole(channel, frame)
    if (channel.cursor) return this.#sendPart(channel, channel.cursor, body)
    if (mayBegin) {
      this.#unfinishedFrames++
      channel.cursor = new BodyCursor(body)
      this.#transmit([u32(body.length), Uint8Array.of(kind)], tagOf(FrameKind.Begin, argument, channel.id), NO_BODY)
    }
    channel.moveTo(mayBegin ? this.#ready : this.#waitingToBegin)
    return 0
  }

  #sendWhole(channel: Channel, { kind, argument, body }: Frame): number {
    if (body.lent.length > 0 && sizeOf(body.parts) !== body.length) return this.#handleDetached()
    this.#transmit(body.parts, tagOf(kind, argument, channel.id), body)
    if (!this.#link.hasEnded) this.#endFrame(channel)
    this.#requeue(channel)
    return body.length
  }

  #sendPart(channel: Channel, cursor: BodyCursor, body: Body): number {
    const parts = cursor.take(this.#isUncopied(body) ? MAX_MESSAGE_BYTES : PART_BYTES)
    if (!parts) return this.#handleDetached()
    this.#transmit(parts, tagOf(FrameKind.Part, 0, channel.id), body)
    if (cursor.left === 0 && !this.#link.hasEnded) this.#endFrame(channel)
    this.#requeue(channel)
    return sizeOf(parts)
  }

  #endFrame(channel: Channel): void {
    if (channel.cursor) this.#unfinishedFrames--
    channel.cursor = undefined
    this.#dequeue(channel)
  }

  #handleDetached(): number {
    this.#stop(typeError('a lent view was detached or resized before it had been released'))
    return 0
  }

  #transmit(parts: Uint8Array[], tag: number, body: Body): void {
    if (this.#isUncopied(body)) {
      this.#transmitUncopied(parts, tag, body)
      return
    }
    const isSent = this.#link.trySend(parts, tag)
    if (isSent || this.#link.hasEnded) return
    this.#hold(body)
    this.#isPaused = true
    this.#link.send(parts, tag, () => {
      this.#release(body)
      this.#resume()
    })
  }

  #transmitUncopied(parts: Uint8Array[], tag: number, body: Body): void {
    const bytes = Math.max(sizeOf(parts), LEAST_BYTES)
    this.#hold(body)
    this.#uncopiedBytes += bytes
    this.#link.sendZeroCopy(parts, tag, () => {
      this.#release(body)
      this.#uncopiedBytes -= bytes
      this.#handleWaitEnded()
    })
  }
}
