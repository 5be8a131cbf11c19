// One call at its server, from its CALL until its method has stopped.
import type { X509Certificate } from 'node:crypto'
import { nothing } from '../common/deadline'
import { isTraced, SERVE } from '../common/diagnostics'
import { errorAt } from '../common/errors'
import { type Deferred, deferred } from '../common/promises'
import type { Cancel } from '../common/timers'
import type { Address } from '../common/types'
import type { Body } from '../frames/body'
import type { Clock } from '../frames/link'
import { expect, padded, readU32 } from '../frames/wire'
import { decodeValue } from '../values/decode'
import { encodeValue } from '../values/encode'
import { releaseLent } from '../values/lend'
import type { CallChannel } from './call-channel'
import { type ItemOrigin, ItemReceiver } from './item-receiver'
import { type ItemDestination, ItemSender } from './item-sender'
import {
  CALL_HEAD_BYTES,
  CallFlag,
  CallKind,
  checkHeaders,
  encodeThrown,
  FailureReason,
  FIRST_STREAM_WINDOW,
  type Headers,
  isAsyncIterable,
} from './wire'

/** What a method is told of its call. */
export interface CallContext {
  /** Aborts when the caller cancels, its deadline passes, or its connection is lost. */
  signal: AbortSignal
  headers: Readonly<Record<string, string>>
  remoteAddress: Address
  /** The client's `metadata` option. */
  peerMetadata: Buffer
  /** The certificate that the client proved, if the server's `tls` has a `ca`. */
  peerCertificate: X509Certificate | undefined
}

/** What is the same for all of a connection's calls. */
export type Client = Pick<CallContext, 'peerMetadata' | 'peerCertificate'>

export interface BoundMethod {
  readonly name: string
  readonly run: (request: unknown, context: CallContext) => unknown
}

export interface CallHost {
  readonly clock: Clock
  readonly client: Client
  readonly maxBytes: number
  /** The call has sent its last frame. */
  handleFinished(channel: number): void
}

const NO_HEADERS: Headers = Object.freeze({})

/** Making a signal costs more than all the rest of a call, so it is made when it is asked for. */
class Context implements CallContext {
  declare signal: AbortSignal
  headers: Headers
  remoteAddress: Address
  peerMetadata: Buffer
  peerCertificate: X509Certificate | undefined
  readonly #call: ServedCall

  /** It is each context's own property, so that `{ ...context }` has it. */
  static readonly #signal: PropertyDescriptor & ThisType<Context> = {
    enumerable: true,
    configurable: true,
    get() {
      return this.#call.signal
    },
    set(value: AbortSignal) {
      Object.defineProperty(this, 'signal', { value, writable: true })
    },
  }

  constructor(call: ServedCall, headers: Headers, { peerMetadata, peerCertificate }: Client) {
    this.#call = call
    this.headers = headers
    this.remoteAddress = call.remoteAddress
    this.peerMetadata = peerMetadata
    this.peerCertificate = peerCertificate
    Object.defineProperty(this, 'signal', Context.#signal)
  }
}

export class ServedCall implements ItemOrigin, ItemDestination {
  readonly #host: CallHost
  readonly #channel: CallChannel
  #expectsStream = false
  #expiresAt = Infinity
  #cancelTimer: Cancel | undefined
  #controller: AbortController | undefined
  #aborted: { reason: FailureReason; error: Error } | undefined
  #requestItems: ItemReceiver | undefined
  #replyItems: ItemSender | undefined
  #isFinished = false
  /** For a call that is traced: it settles as the call does. */
  #outcome: Deferred<unknown> | undefined

  constructor(host: CallHost, channel: CallChannel) {
    this.#host = host
    this.#channel = channel
  }

  get remoteAddress(): Address {
    return this.#channel.remoteAddress
  }

  get signal(): AbortSignal {
    if (this.#controller) return this.#controller.signal
    const { clock } = this.#host
    this.#controller = new AbortController()
    if (this.#aborted) this.#controller.abort(this.#aborted.error)
    // The caller cancels at its deadline, unless it is stuck.
    else if (this.#expiresAt !== Infinity && !this.#isFinished)
      this.#cancelTimer = clock.after(this.#expiresAt - clock.now(), () => this.#expire())
    return this.#controller.signal
  }

  start(method: BoundMethod, frame: Buffer): void {
    const [timeoutMs, word] = [readU32(frame), readU32(frame, 4)]
    const [headerBytes, flags] = [word & 0xffff, word >>> 16]
    const valueStart = CALL_HEAD_BYTES + padded(headerBytes)
    expect(valueStart <= frame.length, 'a frame is cut short')
    expect(frame.length - valueStart <= this.#host.maxBytes, 'a request is too large')
    this.#expectsStream = (flags & CallFlag.ExpectsStream) !== 0
    if (timeoutMs !== 0) this.#expiresAt = this.#host.clock.now() + timeoutMs
    if (flags & CallFlag.StreamsRequest) this.#requestItems = new ItemReceiver(this)
    try {
      const headers =
        headerBytes === 0
          ? NO_HEADERS
          : checkHeaders(decodeValue(frame.subarray(0, CALL_HEAD_BYTES + headerBytes), CALL_HEAD_BYTES))
      const request = this.#requestItems?.iterator ?? decodeValue(frame, valueStart)
      const context = new Context(this, headers, this.#host.client)
      if (isTraced(SERVE)) this.#runTraced(method, request, context)
      else this.#run(method, request, context)
    } catch (error) {
      this.handleError(error)
    }
  }

  #runTraced(method: BoundMethod, request: unknown, context: Context): void {
    const outcome = deferred<unknown>()
    this.#outcome = outcome
    const run = () => {
      this.#run(method, request, context)
      return outcome.promise
    }
    const { headers, remoteAddress } = context
    SERVE.tracePromise(run, { method: method.name, request, headers, remoteAddress }).catch(nothing)
  }

  #run({ run }: BoundMethod, request: unknown, context: Context): void {
    try {
      const result = run(request, context)
      if (typeof (result as PromiseLike<unknown> | undefined)?.then === 'function') void this.#await(result)
      else this.#handleResult(result)
    } catch (error) {
      this.handleError(error)
    }
  }

  async #await(result: unknown): Promise<void> {
    try {
      this.#handleResult(await result)
    } catch (error) {
      this.handleError(error)
    }
  }

  /** Throws if the result cannot be sent. */
  #handleResult(result: unknown): void {
    const isStream = isAsyncIterable(result)
    if (isStream) this.#replyItems = new ItemSender(result, this)
    if (this.#aborted || isStream !== this.#expectsStream) {
      if (!isStream) releaseLent(result)
      this.#fail(this.#aborted?.reason ?? FailureReason.WrongShape)
    } else if (this.#replyItems) {
      this.#replyItems.setCredit(FIRST_STREAM_WINDOW)
    } else {
      const reply = encodeValue(result, 'reply')
      try {
        this.#channel.sendValue(CallKind.Reply, reply)
      } finally {
        reply.release()
      }
      this.#outcome?.resolve(result)
      this.#finish()
    }
  }

  handleFrame(kind: number, argument: number, body: Buffer): void {
    const items = this.#requestItems
    if (kind === CallKind.Cancel) this.#handleCancel(argument)
    else if (kind === CallKind.Item && items) items.handleItem(body)
    else if (kind === CallKind.End && items) items.end()
    else if (kind === CallKind.Credit) this.#channel.handleCredit(this.#replyItems, body)
    else expect(false, 'a frame does not suit its call')
  }

  #handleCancel(reason: FailureReason): void {
    this.#channel.discardQueued()
    if (reason === FailureReason.Expired) this.#expire()
    else this.abort(errorAt(this.remoteAddress, 'ERR_CLOSED', 'the caller has cancelled the call'))
  }

  #expire(): void {
    this.abort(errorAt(this.remoteAddress, 'ETIMEDOUT', "the caller's deadline has passed"), FailureReason.Expired)
  }

  /** The last frame follows when the method has stopped. */
  abort(error: Error, reason = FailureReason.Cancelled): void {
    if (this.#aborted) return
    this.#aborted = { reason, error }
    this.#requestItems?.abort(() => Promise.reject(error))
    if (this.#replyItems) this.#fail(reason)
    this.#controller?.abort(error)
  }

  /** A stream's source gets to clean up first. */
  #fail(reason: FailureReason, thrown?: unknown): void {
    const report = () => {
      if (this.#isFinished) return
      const given = this.#aborted?.reason ?? reason
      this.#outcome?.reject(this.#aborted?.error ?? (given === FailureReason.Threw ? thrown : this.#wrongShape()))
      this.#channel.send(CallKind.Failed, given, given === FailureReason.Threw ? encodeThrown(thrown) : undefined)
      this.#finish()
    }
    if (this.#replyItems) void this.#replyItems.stop().then(report)
    else report()
  }

  #wrongShape(): Error {
    const what = this.#expectsStream
      ? 'no stream, where its caller expects one'
      : 'a stream, where its caller expects none'
    return errorAt(this.remoteAddress, 'ERR_NO_METHOD', `the method has returned ${what}`)
  }

  #finish(): void {
    this.#isFinished = true
    this.#cancelTimer?.()
    this.#outcome?.resolve(undefined)
    this.#requestItems?.abort(() =>
      Promise.reject(errorAt(this.remoteAddress, 'ERR_CLOSED', 'the method has finished')),
    )
    this.#host.handleFinished(this.#channel.id)
  }

  grantCredit(credit: number): void {
    this.#channel.grantCredit(credit)
  }

  /** The caller gets no more credit, and stops at the last frame. */
  handleReturn(): void {}

  sendItem(item: Body): void {
    this.#channel.sendValue(CallKind.Item, item)
  }

  handleEnd(): void {
    this.#channel.send(CallKind.End)
    this.#finish()
  }

  handleError(error: unknown): void {
    this.#fail(FailureReason.Threw, error)
  }
}
