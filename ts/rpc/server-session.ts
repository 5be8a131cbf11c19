// A server's connection to one client: starts its calls, and passes its frames on to them.
import type { Link } from '../channels/link'
import { type FrameHandler, Multiplexer } from '../channels/multiplexer'
import { CONNECTION, expect, u32 } from '../channels/wire'
import type { Clock } from '../common/clock'
import { errorAt } from '../common/errors'
import { RESOLVED } from '../common/promises'
import { Queue } from '../common/queue'
import { CallChannel } from './call-channel'
import type { Client } from './call-context'
import type { ItemBudget } from './item-receiver'
import type { BoundMethod, MethodTable } from './method-table'
import type { Middleware } from './middleware'
import { DEFAULT_LIMITS, Places } from './places'
import { ReplyBudget } from './reply-budget'
import { RequestBudget } from './request-budget'
import { type CallHost, ServedCall } from './served-call'
import { Strays } from './strays'
import { isTurnFree, takeTurn } from './turns'
import { CallKind, FailureReason, largestValue, MAX_CALL_OVERHEAD } from './wire'

/** While the calls whose methods have yet to start hold this much, the connection is not read. */
const MOST_UNREAD_CALL_BYTES = 64 << 20
const MOST_UNREAD_ITEM_BYTES = 64 << 20

/** What all of a server's connections share. */
export interface ServerTerms extends MethodTable {
  /** Or `DEFAULT_LIMITS`. */
  readonly maxConcurrentCalls: number
  readonly maxBytes: number
  readonly middleware?: readonly Middleware[] | undefined
}

export class ServerSession implements FrameHandler, CallHost {
  readonly multiplexer: Multiplexer
  readonly clock: Clock
  readonly client: Client
  readonly maxBytes: number
  readonly middleware: readonly Middleware[] | undefined
  readonly strays: Strays | undefined
  readonly itemBudget: ItemBudget = { spareBytes: MOST_UNREAD_ITEM_BYTES }
  readonly requestBudget: RequestBudget
  readonly #terms: ServerTerms
  readonly #places: Places
  /** By channel. A Map would be rebuilt over and over as calls come and go. */
  readonly #calls: (ServedCall | undefined)[] = [undefined]
  readonly #budgets = new Map<BoundMethod, ReplyBudget>()
  #unreadCallBytes = 0
  /** The calls that wait for their turn. */
  readonly #waiting = new Queue<ServedCall>()
  #isStartingWaiting = false
  #isClosed = false

  constructor(link: Link, { peerMetadata, peerCertificate }: Client, terms: ServerTerms, clock: Clock, isReady = true) {
    this.multiplexer = new Multiplexer(link, this)
    this.clock = clock
    this.client = { peerMetadata, peerCertificate }
    this.maxBytes = terms.maxBytes
    this.middleware = terms.middleware
    this.strays = terms.maxConcurrentCalls === DEFAULT_LIMITS ? new Strays(terms.strays) : undefined
    this.requestBudget = new RequestBudget(terms.methods.length, terms.maxBytes)
    this.#terms = terms
    this.#places = new Places(terms.maxConcurrentCalls)
    this.multiplexer.open(terms.maxBytes, [
      u32(terms.maxConcurrentCalls),
      u32(terms.names.length),
      terms.names,
      u32(Number(!isReady)),
    ])
    this.multiplexer.outbox.onProgress = () => {
      for (const budget of this.#budgets.values()) budget.serveLine()
    }
  }

  /** The calls whose last frames have not left. */
  countUnanswered(): number {
    const queued = this.multiplexer.outbox.count(CallKind.Reply, CallKind.Failed, CallKind.End)
    return this.#isClosed ? 0 : this.#places.size + queued
  }

  sendReady(isReady: boolean): void {
    this.multiplexer.outbox.send(CallKind.Ready, Number(isReady), CONNECTION)
  }

  /** Asks the client to close the connection when its calls have settled. */
  drain(): void {
    this.multiplexer.outbox.send(CallKind.Drain, 0, CONNECTION)
  }

  maxBytesOf(kind: number): number | undefined {
    if (kind === CallKind.Call) return largestValue(this.maxBytes) + MAX_CALL_OVERHEAD
    return kind === CallKind.Item ? largestValue(this.maxBytes) : undefined
  }

  handleOpen(): void {}

  handleFrame(kind: number, argument: number, channel: number, body: Buffer): void {
    expect(channel !== CONNECTION && channel <= this.#places.capacity, 'a call is past the limit')
    const call = this.#calls[channel]
    if (kind === CallKind.Call) this.#accept(call, argument, channel, body)
    else if (call) call.handleFrame(kind, argument, body)
    else if (kind === CallKind.Cancel) this.#withdrawReply(channel)
  }

  /** The method has finished, but some of what it gave may have yet to leave. */
  #withdrawReply(channel: number): void {
    const { outbox } = this.multiplexer
    const firstUnsent = outbox.withdraw(channel)
    if (firstUnsent < Infinity) outbox.send(CallKind.Failed, FailureReason.Cancelled, channel)
  }

  #accept(earlier: ServedCall | undefined, methodId: number, id: number, frame: Buffer): void {
    const method = this.#terms.methods[methodId]
    expect(method, 'it has called a method that is not listed')
    expect(!earlier, 'it has called on a channel in use')
    const budget = this.#budgets.get(method) ?? this.#openBudget(method)
    const channel = new CallChannel(this.multiplexer, id, budget)
    const call = new ServedCall(this, channel, method, budget, frame)
    expect(this.#places.hasRoomIn(channel.lane), 'a call is past the limit')
    this.#places.take(channel.lane)
    this.#calls[id] = call
    this.addUnreadBytes(frame.length)
    call.handleAccepted()
    this.#schedule(call)
  }

  #openBudget(method: BoundMethod): ReplyBudget {
    const budget = new ReplyBudget(this.multiplexer.outbox, this.clock, method.replySize)
    this.#budgets.set(method, budget)
    return budget
  }

  addUnreadBytes(change: number): void {
    const wasFull = this.#unreadCallBytes >= MOST_UNREAD_CALL_BYTES
    this.#unreadCallBytes += change
    if (wasFull !== this.#unreadCallBytes >= MOST_UNREAD_CALL_BYTES) this.multiplexer.link.setPaused(!wasFull)
  }

  /**
   * The first call of a burst starts at once. The others wait until all that has arrived has been read, so that those that
   * have been given up never run. A first call with a deadline waits too, as its CANCEL may be in the burst.
   */
  #schedule(call: ServedCall): void {
    const { link } = this.multiplexer
    const hasMore = link.hasUnread
    // Calls that have come together are answered together.
    if (hasMore) link.cork()
    const startsNow = !this.#isStartingWaiting && !(hasMore && call.hasDeadline) && isTurnFree()
    if (startsNow) call.start()
    else this.#waiting.push(call)
    if ((hasMore || !startsNow) && !this.#isStartingWaiting) void this.#startWaiting()
  }

  startLater(call: ServedCall): void {
    this.#waiting.push(call)
    if (!this.#isStartingWaiting) void this.#startWaiting()
  }

  async #startWaiting(): Promise<void> {
    const { link } = this.multiplexer
    this.#isStartingWaiting = true
    await RESOLVED
    for (let call = this.#waiting.shift(); call; call = this.#waiting.shift()) {
      const turn = takeTurn(call)
      if (turn) await turn
      if (this.#waiting.size > 0) link.cork()
      call.start()
      const pause = this.#waiting.size > 0 ? link.pause() : undefined
      if (pause) await pause
    }
    this.#isStartingWaiting = false
  }

  handleFinished({ id, lane }: CallChannel): void {
    this.#calls[id] = undefined
    this.#places.free(lane)
  }

  handleClose(cause: Error | undefined): void {
    const { remoteAddress } = this.multiplexer.link
    this.#isClosed = true
    if (!this.#calls.some((call) => call)) return
    const error = errorAt(remoteAddress, 'ECONNRESET', "the caller's connection is lost", cause && { cause })
    for (const call of this.#calls) call?.abort(error)
  }
}
