// One call at its caller, from when it is made until it has settled, on however many connections.

import { Body } from '../channels/body'
import type { Link } from '../channels/link'
import { expect, readU32 } from '../channels/wire'
import { OUTGOING } from '../common/buffers'
import { nothing } from '../common/deadline'
import { type ErrorCode, errorAt, throwToCaller, type WeftError } from '../common/errors'
import { printable } from '../common/printable'
import type { Deferred } from '../common/promises'
import type { Cancel } from '../common/timers'
import type { Address } from '../common/types'
import { encodeValue } from '../values/encode'
import type { CallChannel } from './call-channel'
import { type ItemOrigin, ItemReceiver } from './item-receiver'
import { type ItemDestination, ItemSender } from './item-sender'
import { decodeThrown } from './thrown'
import {
  CallFlag,
  CallKind,
  callHeadBytes,
  costOfItem,
  decodeValue,
  FailureReason,
  isAsyncIterable,
  writeCallHead,
  writeCallTimeout,
} from './wire'

const MOST_RETRIES = 3
/** A call that never left is harmless to send again, but its request may be what makes each connection fail. */
const MOST_RESENDS = 8

/** The failures that come with an error, and what each says of the method. */
const REMOTE_FAILURES: Partial<Record<FailureReason, string>> = {
  [FailureReason.Threw]: 'threw',
  [FailureReason.BadRequest]: 'has not run, as the server cannot read the request:',
  [FailureReason.BadReply]: 'has run, but what it gave cannot be sent:',
}

export const isAborted = (signal: AbortSignal): boolean => signal.aborted

export interface CallTerms {
  /** Encoded. */
  headers?: Uint8Array | undefined
  isIdempotent?: boolean | undefined
  timeoutMs?: number | undefined
  /** Any of them gives the call up. */
  signals?: readonly AbortSignal[] | undefined
}

/** The connection that a call is on. */
export interface CallCarrier {
  /** The call has settled before the server's last frame. */
  cancel(channel: CallChannel, reason: FailureReason): void
}

export class ClientCall implements ItemOrigin, ItemDestination {
  readonly method: string
  /** Whether it streams, either way. */
  readonly isStream: boolean
  /** The size of the request's value. */
  readonly requestBytes: number
  readonly timeoutMs: number | undefined
  readonly signals: readonly AbortSignal[] | undefined
  /** When its deadline passes, on the balancer's clock. */
  expiresAt = Infinity
  /** When it was last sent, if the client had a choice of servers then. */
  sentAt: number | undefined
  /** Of the server that it was last given to. */
  remoteAddress: Address
  /** Set once a connection has been lost on which its method may have run. */
  lostWith: WeftError | undefined
  /** While it waits for a server: takes it out of its queue. */
  leaveQueue: (() => void) | undefined
  /** While it waits with no deadline, and no server is connected. */
  cancelWaitTimer: Cancel | undefined
  /** Whether its timer runs and its signal is listened to. */
  isWatched = false
  stopWatching = nothing
  /** For a call that is traced: it settles as the call does. */
  outcome: Deferred<unknown> | undefined
  readonly #onSettled: (call: ClientCall) => void
  /** Kept until it will not be sent again. */
  #request: Body | undefined
  #retriesLeft: number
  #resendsLeft = MOST_RESENDS
  readonly #requestItems: ItemSender | undefined
  #hasRequestEnded = false
  #replyItems: ItemReceiver | undefined
  #resolve: (value: unknown) => void = nothing
  #carrier: CallCarrier | undefined
  #channel: CallChannel | undefined
  /** That of its last channel. Items may be read after the channel has gone. */
  #link: Link | undefined
  #cancelReason = FailureReason.Cancelled
  #isSettled = false

  /** Throws if the request is no value. */
  constructor(
    method: string,
    request: unknown,
    expectsStream: boolean,
    { headers, isIdempotent, timeoutMs, signals }: CallTerms,
    address: Address,
    onSettled: (call: ClientCall) => void,
  ) {
    const headBytes = callHeadBytes(headers)
    const isStreamed = isAsyncIterable(request)
    this.#request = isStreamed ? new Body([OUTGOING.allocate(headBytes)]) : encodeValue(request, 'request', headBytes)
    this.#requestItems = isStreamed ? new ItemSender(request, this) : undefined
    const flags = (expectsStream ? CallFlag.ExpectsStream : 0) | (isStreamed ? CallFlag.StreamsRequest : 0)
    writeCallHead(this.#request.parts[0] as Buffer, headers, flags)
    this.method = method
    this.isStream = flags !== 0
    this.requestBytes = this.#request.length - headBytes
    this.timeoutMs = timeoutMs
    this.signals = signals
    this.remoteAddress = address
    this.#retriesLeft = isIdempotent ? MOST_RETRIES : 0
    this.#onSettled = onSettled
  }

  /** One of these two is called, once, before the call is started. */
  reply(): Promise<unknown> {
    return new Promise((resolve) => {
      this.#resolve = resolve
    })
  }

  replyItems(): AsyncIterableIterator<unknown> {
    this.#replyItems = new ItemReceiver(this)
    return this.#replyItems.iterator
  }

  get needsWatching(): boolean {
    return (this.signals !== undefined || this.expiresAt !== Infinity) && !this.isWatched && !this.#isSettled
  }

  /** Whether it streams neither way, and its CALL left as soon as it was sent. */
  get isPlainAndSent(): boolean {
    return !this.isStream && this.#channel?.hasCallLeftAtOnce === true
  }

  /** For a call that may not be watched yet. Gives the call up if a signal has aborted, and returns whether one has. */
  heedSignal(): boolean {
    const aborted = this.signals?.find(isAborted)
    if (aborted) this.abort(aborted.reason)
    return aborted !== undefined
  }

  /** The caller's memory may change once the call that made this has returned. */
  keepRequest(): void {
    this.#request?.copyBorrowed()
  }

  send(carrier: CallCarrier, channel: CallChannel, methodId: number, timeLeftMs: number): void {
    const request = this.#request as Body
    this.#carrier = carrier
    this.#channel = channel
    this.#link = channel.link
    request.unstage()
    writeCallTimeout(request.parts[0] as Buffer, timeLeftMs)
    channel.sendCall(methodId, request)
    if (this.#retriesLeft > 0) this.keepRequest()
    else this.#releaseRequest()
    if (this.#hasRequestEnded) channel.send(CallKind.End)
  }

  handleFrame(channel: CallChannel, kind: number, argument: number, body: Buffer): void {
    const items = this.#replyItems
    if (!this.isWatched && this.heedSignal()) return
    if (kind === CallKind.Reply && !items) this.#handleReply(body)
    else if (kind === CallKind.Item && items) items.handleItem(body, channel)
    else if (kind === CallKind.End && items) this.#finish(() => items.end())
    else if (kind === CallKind.Failed) this.fail(this.#errorFor(argument, body))
    else if (kind === CallKind.Credit && this.#requestItems) this.#requestItems.addCredit(readU32(body))
    else expect(false, 'a frame does not suit its call')
  }

  #handleReply(body: Buffer): void {
    try {
      const reply = decodeValue(body, 'reply')
      this.#resolve(reply)
      this.outcome?.resolve(reply)
      this.#settle()
    } catch (error) {
      this.fail(errorAt(this.remoteAddress, 'ERR_PROTOCOL', (error as Error).message))
    }
  }

  #errorFor(reason: FailureReason, body: Buffer): WeftError {
    if (reason === FailureReason.Expired) return this.timedOut()
    if (reason === FailureReason.WrongShape || reason === FailureReason.WrongResult) {
      const hasRun = reason === FailureReason.WrongResult ? 'has run, but ' : ''
      const advice = this.#replyItems ? 'returns no stream: use `call`' : 'returns a stream: use `stream`'
      return errorAt(this.remoteAddress, 'ERR_NO_METHOD', `${this.#name} ${hasRun}${advice}`)
    }
    if (reason === FailureReason.Overloaded) {
      const why =
        'has not run: the server holds too many of its calls, such as those that were given up and ignore their `signal`'
      return errorAt(this.remoteAddress, 'ERR_OVERLOADED', `${this.#name} ${why}`)
    }
    const what = REMOTE_FAILURES[reason]
    expect(what, 'it has failed a call for no known reason')
    try {
      const cause = decodeThrown(body)
      return errorAt(this.remoteAddress, 'ERR_REMOTE', `${this.#name} ${what} ${cause.stack}`, { cause })
    } catch (error) {
      return errorAt(this.remoteAddress, 'ERR_PROTOCOL', (error as Error).message)
    }
  }

  get #name(): string {
    return `the method ${printable(JSON.stringify(this.method))}`
  }

  timedOut(): WeftError {
    const isSent = this.lostWith !== undefined || (this.#channel !== undefined && !this.#channel.unsentCall)
    const awaited = this.leaveQueue ? ', as the server had as many calls under way as it takes' : ''
    const what = isSent
      ? `did not finish in ${this.timeoutMs} ms`
      : `has not run: the call was never sent in ${this.timeoutMs} ms${awaited}`
    return errorAt(this.remoteAddress, 'ETIMEDOUT', `${this.#name} ${what}`)
  }

  noSuchMethod(): WeftError {
    return errorAt(this.remoteAddress, 'ERR_NO_METHOD', `${this.#name} does not exist`)
  }

  /** Returns whether it is to be tried again. If not, it has failed. */
  handleLoss(cause: Error | undefined): boolean {
    const unsent = this.#channel?.unsentCall
    const loss = (code: ErrorCode, what: string) =>
      errorAt(this.remoteAddress, code, `the connection was lost, and ${this.#name} ${what}`, cause && { cause })
    this.#carrier = this.#channel = undefined
    if (!unsent) this.lostWith = loss('ECONNRESET', 'may have run')
    const triesLeft = unsent ? this.#resendsLeft-- : this.#retriesLeft--
    if (triesLeft === 0 || this.#requestItems?.hasSent || this.#replyItems?.hasReceived) {
      this.fail(this.lostWith ?? loss('ERR_UNAVAILABLE', 'has not run, as the call was never sent whole'))
      return false
    }
    if (!this.#request) unsent?.hold()
    this.#request ??= unsent
    this.#requestItems?.restart()
    return true
  }

  /** The items that have come can still be read. */
  fail(error: WeftError): void {
    if (!this.isWatched && this.heedSignal()) return
    this.outcome?.reject(error)
    this.#finish(() => (this.#replyItems ? this.#replyItems.fail(error) : this.#resolve(throwToCaller(error))))
  }

  /** For the caller's own reasons, so what is unread is dropped, and the error stays as it is. */
  abort(error: unknown): void {
    this.#giveUp(error, () => Promise.reject(error))
  }

  expire(error: WeftError): void {
    this.#cancelReason = FailureReason.Expired
    this.#giveUp(error, () => throwToCaller(error))
  }

  #giveUp(error: unknown, reject: () => Promise<never>): void {
    this.outcome?.reject(error)
    this.#finish(() => (this.#replyItems ? this.#replyItems.abort(reject) : this.#resolve(reject())))
  }

  #finish(tellCaller: () => void): void {
    if (this.#isSettled) return
    tellCaller()
    this.#settle()
  }

  #settle(): void {
    this.#isSettled = true
    this.outcome?.resolve(undefined)
    this.stopWatching()
    this.#releaseRequest()
    void this.#requestItems?.stop()
    if (this.#channel) this.#carrier?.cancel(this.#channel, this.#cancelReason)
    this.#carrier = this.#channel = undefined
    this.#onSettled(this)
  }

  /** The server's last frame has come, so there is nothing left to cancel. */
  leaveChannel(): void {
    this.#carrier = undefined
  }

  #releaseRequest(): void {
    this.#request?.release()
    this.#request = undefined
  }

  grantCredit(credit: number): void {
    this.#channel?.sendCost(CallKind.Credit, credit)
  }

  pause(): Promise<void> | undefined {
    return this.#link?.pause()
  }

  handleReturn(): void {
    this.#finish(nothing)
  }

  sendItem(item: Body): void {
    this.#channel?.checkValue('item', item)
    this.#channel?.send(CallKind.Item, 0, item)
  }

  askForCredit(item: Body): void {
    this.#channel?.checkValue('item', item)
    this.#channel?.sendCost(CallKind.Need, costOfItem(item.length))
    item.stager ??= this.#link?.stager
  }

  handleEnd(): void {
    this.#hasRequestEnded = true
    this.#channel?.send(CallKind.End)
  }

  handleError(error: unknown): void {
    this.abort(error)
  }

  handleBadItem(error: unknown): void {
    this.abort(error)
  }
}
