// One call at its server, from its CALL until its method has stopped.
import { AsyncResource } from 'node:async_hooks'
import type { Body } from '../channels/body'
import { expect, padded, readU32 } from '../channels/wire'
import type { Clock } from '../common/clock'
import { nothing } from '../common/deadline'
import { isTraced, SERVE } from '../common/diagnostics'
import { errorAt, WeftError } from '../common/errors'
import { type Deferred, deferred } from '../common/promises'
import type { Cancel } from '../common/timers'
import type { Address } from '../common/types'
import { Decoder } from '../values/decode'
import { encodeValue } from '../values/encode'
import { Lender, releaseLent } from '../values/lend'
import { Admission, type AdmissionHost } from './admission'
import type { CallChannel } from './call-channel'
import { type CallContext, type Client, contextOf } from './call-context'
import { type ItemBudget, type ItemOrigin, ItemReceiver } from './item-receiver'
import { type ItemDestination, ItemSender } from './item-sender'
import type { BoundMethod } from './method-table'
import { type InterceptedCall, type Middleware, MiddlewareRun } from './middleware'
import { laneOf } from './places'
import type { ReplyBudget } from './reply-budget'
import { type Strays, weightOfStray } from './strays'
import { encodeThrown } from './thrown'
import { endTurn, isTurnFree, takeTurn } from './turns'
import {
  CALL_HEAD_BYTES,
  CallFlag,
  CallKind,
  checkHeaders,
  FailureReason,
  FIRST_STREAM_WINDOW,
  type Headers,
  isAsyncIterable,
  largestValue,
  unreadable,
} from './wire'

export interface CallHost extends AdmissionHost {
  readonly clock: Clock
  readonly client: Client
  readonly maxBytes: number
  /** Undefined if there is none. */
  readonly middleware: readonly Middleware[] | undefined
  /** Undefined if `maxConcurrentCalls` is set. Then a call that is given up keeps its place until its method stops. */
  readonly strays: Strays | undefined
  readonly itemBudget: ItemBudget
  /** Has `start` called again, in the call's turn. */
  startLater(call: ServedCall): void
  /** The call has sent its last frame. */
  handleFinished(channel: CallChannel): void
}

const NO_HEADERS: Headers = Object.freeze({})
const PARENT_SLACK_MS = 5
const REASONS_WITH_ERROR = [FailureReason.Threw, FailureReason.BadRequest, FailureReason.BadReply]

export class ServedCall implements InterceptedCall, ItemOrigin, ItemDestination {
  readonly #host: CallHost
  readonly #channel: CallChannel
  readonly #method: BoundMethod
  readonly #admission: Admission
  /** Each call has its own, so that a store which one method enters is not the next one's. */
  #scope = new AsyncResource('WeftnetCall')
  readonly #lender = new Lender()
  /** The CALL, until the method starts. */
  #frame: Buffer | undefined
  readonly #headerBytes: number
  readonly #expectsStream: boolean
  readonly #expiresAt: number
  #cancelTimer: Cancel | undefined
  #controller: AbortController | undefined
  #aborted: { reason: FailureReason; error: unknown } | undefined
  readonly #requestItems: ItemReceiver | undefined
  #replyItems: ItemSender | undefined
  /** 'stray' is a method that still runs after the call's last frame. */
  #state: 'waiting' | 'running' | 'stray' | 'finished' = 'waiting'
  /** For a call that is traced: it settles as the call does. */
  #outcome: Deferred<unknown> | undefined
  #middleware: MiddlewareRun | undefined

  /** The caller's deadline counts from the CALL's arrival, however long the call then waits for its turn. */
  constructor(host: CallHost, channel: CallChannel, method: BoundMethod, budget: ReplyBudget, frame: Buffer) {
    const [timeoutMs, word] = [readU32(frame), readU32(frame, 4)]
    const flags = word >>> 16
    this.#host = host
    this.#channel = channel
    this.#method = method
    this.#admission = new Admission(host, method.id, budget, frame.length)
    this.#frame = frame
    this.#headerBytes = word & 0xffff
    expect(this.#valueStart <= frame.length, 'a frame is cut short')
    expect(frame.length - this.#valueStart <= largestValue(host.maxBytes), 'a request is too large')
    this.#expectsStream = (flags & CallFlag.ExpectsStream) !== 0
    this.#expiresAt = timeoutMs === 0 ? Infinity : (channel.link.arrivedAt || host.clock.now()) + timeoutMs
    this.#requestItems = flags & CallFlag.StreamsRequest ? new ItemReceiver(this, host.itemBudget) : undefined
    channel.lane = laneOf(method.id, this.#expectsStream || this.#requestItems !== undefined)
  }

  get #valueStart(): number {
    return CALL_HEAD_BYTES + padded(this.#headerBytes)
  }

  get hasDeadline(): boolean {
    return this.#expiresAt !== Infinity
  }

  timeLeftMs(): number {
    return this.hasDeadline ? Math.max(0, this.#expiresAt - this.#host.clock.now()) : Infinity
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
    else if (this.hasDeadline && this.#state === 'running')
      this.#cancelTimer = clock.after(this.#expiresAt - clock.now(), () => this.#expire())
    return this.#controller.signal
  }

  /** The session has taken the call on. A call of the wrong shape is refused before its request is given any credit. */
  handleAccepted(): void {
    this.#method.counts.waiting++
    if (this.#method.surelyStreams && !this.#expectsStream) this.fail(FailureReason.WrongShape)
    else this.#requestItems?.topUp()
  }

  /** Runs the method, unless its caller has given up or the connection has no room for it. The turn must be this call's, or free. */
  start(): void {
    if (this.timeLeftMs() === 0) this.#expire()
    if (this.#state !== 'waiting') endTurn(this)
    else if (this.#host.strays?.isOverloaded(this.#method.id)) this.fail(FailureReason.Overloaded)
    else if (this.#admission.tryAdmit()) this.#scope.runInAsyncScope(this.#decodeAndRun, this, this.#frame as Buffer)
    else this.#waitToStart()
  }

  #waitToStart(): void {
    const mayWait = this.#admission.wait(() => this.#host.startLater(this))
    if (mayWait) this.#frame &&= this.#channel.unshared(this.#frame)
    else this.fail(FailureReason.Overloaded)
    endTurn(this)
  }

  /** Throws if the caller would not accept it. */
  #sendValue(kind: CallKind.Reply | CallKind.Item, value: Body): void {
    this.#channel.checkValue(kind === CallKind.Reply ? 'reply' : 'item', value)
    this.#channel.send(kind, 0, value)
    this.#method.replySize.note(value.length)
  }

  #decodeAndRun(frame: Buffer): void {
    const decoder = new Decoder(frame, this.#valueStart)
    let request: unknown
    let headers = NO_HEADERS
    this.#frame = undefined
    try {
      if (this.#headerBytes > 0)
        headers = checkHeaders(
          new Decoder(frame, CALL_HEAD_BYTES, CALL_HEAD_BYTES + this.#headerBytes).decode('headers', unreadable),
        )
      request = this.#requestItems?.iterator ?? decoder.decode('request', unreadable)
    } catch (error) {
      this.fail(FailureReason.BadRequest, error)
      return
    }
    this.#admission.handleStart(decoder.footprint)
    this.#state = 'running'
    this.#method.counts.waiting--
    this.#method.counts.running++
    const context = contextOf(this, this.#method.name, headers, this.#host.client)
    if (isTraced(SERVE)) this.#runTraced(request, context)
    else this.#runIntercepted(request, context)
  }

  #runTraced(request: unknown, context: CallContext): void {
    const outcome = deferred<unknown>()
    this.#outcome = outcome
    const run = () => {
      this.#runIntercepted(request, context)
      return outcome.promise
    }
    const { headers, remoteAddress } = context
    SERVE.tracePromise(run, { method: this.#method.name, request, headers, remoteAddress }).catch(nothing)
  }

  #runIntercepted(request: unknown, context: CallContext): void {
    const layers = this.#host.middleware
    if (!layers) {
      this.#run(request, context)
      return
    }
    this.#middleware = new MiddlewareRun(this, layers, request, context)
    this.#middleware.start()
    // Other methods may run while middleware waits.
    if (!this.#middleware.hasReachedMethod) endTurn(this)
  }

  runMethod(request: unknown, context: CallContext): void {
    const turn = isTurnFree() ? undefined : takeTurn(this)
    if (turn) void turn.then(() => this.#runIfWanted(request, context))
    else this.#runIfWanted(request, context)
    // What is left of the method belongs in the async context that middleware has given it.
    if (this.#state !== 'finished') this.#scope = new AsyncResource('WeftnetCall')
  }

  /** Middleware may have taken a while. */
  #runIfWanted(request: unknown, context: CallContext): void {
    if (this.timeLeftMs() === 0) this.#expire()
    if (this.#aborted) this.fail(this.#aborted.reason)
    else this.#run(request, context)
  }

  #run(request: unknown, context: CallContext): void {
    try {
      const result = this.#lender.run(() => this.#method.run(request, context))
      if (typeof (result as PromiseLike<unknown> | undefined)?.then === 'function') void this.#await(result)
      else this.#handleResult(result)
    } catch (error) {
      this.handleError(error)
    }
  }

  async #await(result: unknown): Promise<void> {
    if (isTurnFree()) takeTurn(this)
    try {
      this.#handleResult(await result)
    } catch (error) {
      this.handleError(error)
    }
  }

  #handleResult(result: unknown): void {
    const isStream = isAsyncIterable(result)
    if (isStream) this.#replyItems = new ItemSender(result, this)
    if (this.#aborted || isStream !== this.#expectsStream) {
      if (!isStream) releaseLent(result)
      this.fail(FailureReason.WrongResult, this.#aborted ? undefined : this.#wrongShape())
    } else if (this.#replyItems) {
      this.#replyItems.addCredit(FIRST_STREAM_WINDOW)
    } else {
      this.#reply(result)
    }
    endTurn(this)
  }

  #reply(result: unknown): void {
    let reply: Body | undefined
    try {
      reply = encodeValue(result, 'reply')
      this.#sendValue(CallKind.Reply, reply)
      this.#outcome?.resolve(result)
      this.#succeed()
    } catch (error) {
      this.fail(FailureReason.BadReply, error)
    }
    reply?.release()
  }

  handleFrame(kind: number, argument: number, body: Buffer): void {
    const items = this.#requestItems
    if (kind === CallKind.Cancel) this.#handleCancel(argument)
    else if (kind === CallKind.Item && items) items.handleItem(body, this.#channel)
    else if (kind === CallKind.End && items) items.end()
    else if (kind === CallKind.Need && items) items.handleNeed(readU32(body))
    else if (kind === CallKind.Credit && this.#replyItems) this.#replyItems.addCredit(readU32(body))
    else expect(false, 'a frame does not suit its call')
  }

  #handleCancel(reason: FailureReason): void {
    this.#channel.withdraw()
    if (reason === FailureReason.Expired) this.#expire()
    else this.abort(errorAt(this.remoteAddress, 'ERR_CLOSED', 'the caller has cancelled the call'))
  }

  #expire(): void {
    this.abort(errorAt(this.remoteAddress, 'ETIMEDOUT', "the caller's deadline has passed"), FailureReason.Expired)
  }

  abort(error: unknown, reason = FailureReason.Cancelled): void {
    if (this.#aborted) return
    this.#aborted = { reason, error }
    this.#middleware?.handleAbort(reason, error)
    this.#requestItems?.abort(() => Promise.reject(error))
    if (this.#state === 'running' && this.#host.strays) {
      this.#sendFailure(reason)
      this.#state = 'stray'
      this.#host.strays.add(this.#method.id, this.#strayWeight)
    }
    // A source's cleaning up and the signal's listeners are the method's own code.
    this.#scope.runInAsyncScope(() => {
      if (this.#replyItems || this.#state === 'waiting') this.fail(reason)
      this.#controller?.abort(error)
    })
  }

  get #strayWeight(): number {
    return weightOfStray(this.#admission.footprint, this.#host.requestBudget.bound)
  }

  /** The method has stopped, or will never start. A stream's source gets to clean up first. */
  fail(reason: FailureReason, error?: unknown): void {
    const report = () => {
      this.#lender.releaseUnsent(reason === FailureReason.Threw)
      if (this.#middleware?.holdFailure(reason, error)) return
      if (this.#state === 'stray') this.#host.strays?.add(this.#method.id, -this.#strayWeight)
      else if (this.#state !== 'finished') this.#sendFailure(reason, error)
      this.#state = 'finished'
    }
    endTurn(this)
    if (this.#replyItems) void this.#replyItems.stop().then(report)
    else report()
  }

  #sendFailure(ownReason: FailureReason, ownError?: unknown): void {
    const { reason, error } = this.#aborted ?? { reason: ownReason, error: ownError }
    this.#outcome?.reject(error)
    this.#method.counts.failed++
    const body = REASONS_WITH_ERROR.includes(reason) ? encodeThrown(error) : undefined
    this.#channel.send(CallKind.Failed, reason, body)
    body?.release()
    this.#finish()
  }

  #wrongShape(): Error {
    const what = this.#expectsStream
      ? 'no stream, where its caller expects one'
      : 'a stream, where its caller expects none'
    return errorAt(this.remoteAddress, 'ERR_NO_METHOD', `the method returns ${what}`)
  }

  #succeed(): void {
    this.#method.counts.succeeded++
    this.#lender.releaseUnsent(false)
    this.#middleware?.handleSuccess()
    this.#finish()
  }

  /** The last frame has been sent. */
  #finish(): void {
    if (this.#state === 'waiting') this.#method.counts.waiting--
    else this.#method.counts.running--
    this.#state = 'finished'
    this.#cancelTimer?.()
    this.#admission.release()
    this.#frame = undefined
    this.#outcome?.resolve(undefined)
    this.#requestItems?.abort(() =>
      Promise.reject(this.#aborted?.error ?? errorAt(this.remoteAddress, 'ERR_CLOSED', 'the method has finished')),
    )
    this.#host.handleFinished(this.#channel)
  }

  grantCredit(credit: number): void {
    this.#channel.sendCost(CallKind.Credit, credit)
  }

  untilRoom(): Promise<void> | undefined {
    return this.#admission.tryClaim() ? undefined : new Promise((resolve) => this.#admission.waitForClaim(resolve))
  }

  pause(): Promise<void> | undefined {
    return this.#channel.link.pause()
  }

  /** The caller gets no more credit, and stops at the last frame. */
  handleReturn(): void {}

  sendItem(item: Body): void {
    this.#sendValue(CallKind.Item, item)
    this.#admission.handleItemSent()
  }

  handleEnd(): void {
    this.#channel.send(CallKind.End)
    this.#succeed()
  }

  handleError(error: unknown): void {
    // A call that was made with this one as its `parent` has whole milliseconds, so its deadline passes a moment sooner.
    if (this.timeLeftMs() < PARENT_SLACK_MS && error instanceof WeftError && error.code === 'ETIMEDOUT') this.#expire()
    this.fail(FailureReason.Threw, error)
  }

  handleBadItem(error: unknown): void {
    this.fail(FailureReason.BadReply, error)
  }
}
