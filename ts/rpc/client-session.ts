// A client's connection to one server: gives calls their channels, and passes the server's frames on to them.

import type { Link } from '../channels/link'
import { type FrameHandler, Multiplexer } from '../channels/multiplexer'
import { CONNECTION, expect, readU32 } from '../channels/wire'
import { CallChannel } from './call-channel'
import type { CallCounts } from './call-counts'
import type { CallCarrier, ClientCall } from './client-call'
import { laneOf, MAX_CONCURRENT_CALLS, methodOf, Places } from './places'
import { RequestTally } from './request-tally'
import { type Candidate, Standing } from './rotation'
import { CallKind, checkSize, decodeValue, FailureReason, largestValue, MAX_METHODS } from './wire'

export interface SessionOwner {
  /** It takes calls from now on. */
  handleReady(): void
  handleRoom(): void
  /** The server says that it is ready, or that it is not. */
  handleReadiness(): void
  /** A call has ended in a way that tells of the server. */
  handleOutcome(call: ClientCall, hasSucceeded: boolean): void
  /** It takes no more calls. This comes once, even if it never was ready. */
  handleRetired(error: Error | undefined): void
  /** Its connection has closed, and these calls are to be tried again. */
  handleClosed(retries: ClientCall[]): void
}

/** Stands for a call that has been cancelled, until the server's last frame. */
const CANCELLED = Symbol('cancelled')

export class ClientSession implements FrameHandler, CallCarrier, Candidate {
  readonly multiplexer: Multiplexer
  readonly standing = new Standing()
  /** It outlives the connection. This adds to its `succeeded` and `failed`. */
  readonly totals: CallCounts
  isReady = true
  /** A call keeps its place until the server's last frame, even if it is cancelled. */
  places = new Places(1)
  /** The requests under way, which the server may have to hold. */
  #requests = new RequestTally(0, 0)
  readonly #owner: SessionOwner
  readonly #maxBytes: number
  #methodIds = new Map<string, number>()
  /** By channel. */
  readonly #calls: (ClientCall | typeof CANCELLED | undefined)[] = [undefined]
  /** The last to be freed is used first, which keeps numbers low and tags narrow. */
  readonly #freeChannels: CallChannel[] = []
  readonly #channels: (CallChannel | undefined)[] = [undefined]
  #unsettledCalls = 0
  #hasOpened = false
  #isRetired = false

  constructor(link: Link, maxBytes: number, totals: CallCounts, owner: SessionOwner) {
    this.totals = totals
    this.multiplexer = new Multiplexer(link, this)
    this.#owner = owner
    this.#maxBytes = maxBytes
    this.multiplexer.open(maxBytes)
  }

  get load(): number {
    return this.places.size
  }

  get isCutOff(): boolean {
    const { link } = this.multiplexer
    return link.isInOutage || link.hasEnded
  }

  /** It has opened, and has not retired. */
  get isInUse(): boolean {
    return this.#hasOpened && !this.#isRetired
  }

  get methods(): string[] {
    return [...this.#methodIds.keys()]
  }

  /** Its calls that have not settled. */
  count(): Pick<CallCounts, 'running' | 'waiting'> {
    const isUnsent = (call: unknown, id: number) => typeof call === 'object' && this.#channels[id]?.unsentCall
    const waiting = this.multiplexer.outbox.queuedBytes === 0 ? 0 : this.#calls.filter(isUnsent).length
    return { running: this.#unsettledCalls - waiting, waiting }
  }

  /** Whether it could take a call to some method. */
  get hasRoom(): boolean {
    return !this.places.isFull && !this.multiplexer.link.hasEnded
  }

  hasRoomFor({ method, isStream }: ClientCall): boolean {
    const methodId = this.#methodIds.get(method)
    if (!this.hasRoom || methodId === undefined) return this.hasRoom
    return this.places.hasRoomIn(laneOf(methodId, isStream)) && this.#requests.hasRoomFor(methodId)
  }

  /** It must have room for the call. */
  start(call: ClientCall, timeLeftMs: number): void {
    const { link, peerMaxBytes } = this.multiplexer
    const methodId = this.#methodIds.get(call.method)
    const tooLarge = checkSize(link.remoteAddress, 'request', call.requestBytes, peerMaxBytes)
    call.remoteAddress = link.remoteAddress
    if (methodId === undefined) {
      this.#noteOutcome(call, false)
      call.fail(call.noSuchMethod())
    } else if (tooLarge) {
      this.totals.failed++
      call.fail(tooLarge)
    } else {
      // A lone call leaves at once. With others under way, more are likely to be made with it.
      if (this.#unsettledCalls > 0) link.cork()
      const channel = this.#freeChannels.pop() ?? this.#newChannel()
      this.#calls[channel.id] = call
      channel.lane = laneOf(methodId, call.isStream)
      channel.requestBytes = call.requestBytes
      this.places.take(channel.lane)
      this.#requests.add(methodId, call.requestBytes)
      this.#unsettledCalls++
      call.send(this, channel, methodId, timeLeftMs)
    }
  }

  #noteOutcome(call: ClientCall, hasSucceeded: boolean): void {
    if (hasSucceeded) this.totals.succeeded++
    else this.totals.failed++
    this.#owner.handleOutcome(call, hasSucceeded)
  }

  #newChannel(): CallChannel {
    const channel = new CallChannel(this.multiplexer, this.#channels.length)
    this.#channels.push(channel)
    return channel
  }

  cancel(channel: CallChannel, reason: FailureReason): void {
    if (reason === FailureReason.Expired) this.#noteOutcome(this.#calls[channel.id] as ClientCall, false)
    else this.totals.failed++
    this.#calls[channel.id] = CANCELLED
    this.#unsettledCalls--
    const wasUnsent = channel.withdraw()
    if (wasUnsent) this.#free(channel)
    else channel.send(CallKind.Cancel, reason)
    this.#closeIfDrained()
  }

  #free(channel: CallChannel): void {
    this.#calls[channel.id] = undefined
    this.#freeChannels.push(channel)
    this.places.free(channel.lane)
    this.#requests.add(methodOf(channel.lane), -channel.requestBytes)
    this.#owner.handleRoom()
  }

  /** Takes no more calls, and closes when those that it has have settled. */
  leave(): void {
    this.#retire(undefined)
    this.#closeIfDrained()
  }

  #retire(error: Error | undefined): void {
    if (this.#isRetired) return
    this.#isRetired = true
    this.#owner.handleRetired(error)
  }

  #closeIfDrained(): void {
    if (this.#isRetired && this.#unsettledCalls === 0) this.multiplexer.outbox.finish()
  }

  maxBytesOf(kind: number): number | undefined {
    return kind === CallKind.Reply || kind === CallKind.Item ? largestValue(this.#maxBytes) : undefined
  }

  handleOpen(additions: Buffer): void {
    const [limit, length] = [readU32(additions), readU32(additions, 4)]
    expect(limit <= MAX_CONCURRENT_CALLS, 'its limit on calls is out of range')
    const names = decodeValue(additions.subarray(8, 8 + length), 'methods')
    expect(Array.isArray(names) && names.length <= MAX_METHODS, 'its list of methods is malformed')
    this.places = new Places(limit)
    this.#requests = new RequestTally(names.length, this.multiplexer.peerMaxBytes)
    this.#methodIds = new Map(names.map((name, id) => [name, id]))
    this.#hasOpened = true
    this.isReady = additions[8 + length] !== 1
    if (!this.#isRetired) this.#owner.handleReady()
  }

  handleFrame(kind: number, argument: number, id: number, body: Buffer): void {
    if (id === CONNECTION && kind === CallKind.Drain) {
      this.leave()
      return
    }
    if (id === CONNECTION && kind === CallKind.Ready) {
      this.isReady = argument !== 0
      this.#owner.handleReadiness()
      return
    }
    const call = this.#calls[id]
    const channel = this.#channels[id]
    expect(call && channel, 'a frame belongs to no call')
    if (kind === CallKind.Reply || kind === CallKind.Failed || kind === CallKind.End)
      this.#handleLastFrame(call, channel, kind, argument, body)
    else if (call !== CANCELLED) call.handleFrame(channel, kind, argument, body)
  }

  #handleLastFrame(
    call: ClientCall | typeof CANCELLED,
    channel: CallChannel,
    kind: number,
    argument: number,
    body: Buffer,
  ): void {
    // Callers that are woken together are likely to call again together.
    if (this.multiplexer.link.hasUnread) this.multiplexer.link.cork()
    channel.withdraw()
    if (call !== CANCELLED) {
      call.leaveChannel()
      call.handleFrame(channel, kind, argument, body)
      this.#noteOutcome(call, kind !== CallKind.Failed)
      this.#unsettledCalls--
    }
    this.#free(channel)
    this.#closeIfDrained()
  }

  /** Its calls that have not settled. */
  calls(): ClientCall[] {
    return this.#calls.filter((call) => typeof call === 'object')
  }

  handleClose(error: Error | undefined): void {
    this.#retire(error)
    const retries = []
    for (const call of this.calls()) {
      const isRetried = call.handleLoss(error)
      if (isRetried) retries.push(call)
      else this.totals.failed++
    }
    this.#calls.length = this.#unsettledCalls = 0
    this.#owner.handleClosed(retries)
  }
}
