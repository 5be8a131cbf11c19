// A server's connection to one client: starts its calls, and passes its frames on to them.
import { wrongType } from '../common/checks'
import type { Clock } from '../common/clock'
import { errorAt, rangeError } from '../common/errors'
import { RESOLVED } from '../common/promises'
import { Queue } from '../common/queue'
import type { Link } from '../frames/link'
import { type FrameHandler, Multiplexer } from '../frames/multiplexer'
import { CONNECTION, expect, u32 } from '../frames/wire'
import { encodePlain } from '../values/encode'
import { isPlainObject } from '../values/snapshot'
import { CallChannel } from './call-channel'
import type { Client } from './call-context'
import { DEFAULT_LIMITS, Places } from './places'
import { type BoundMethod, type CallHost, ServedCall } from './served-call'
import { Strays } from './strays'
import { isTurnFree, takeTurn } from './turns'
import { CallKind, FailureReason, largestValue, MAX_CALL_OVERHEAD, MAX_METHODS } from './wire'

/** What all of a server's connections share. */
export interface ServerTerms {
  readonly methods: readonly BoundMethod[]
  /** The methods' names, encoded. */
  readonly names: Uint8Array
  readonly strays: Strays
  /** Or `DEFAULT_LIMITS`. */
  readonly maxConcurrentCalls: number
  readonly maxBytes: number
}

export function methodsOf(service: unknown): Pick<ServerTerms, 'methods' | 'names' | 'strays'> {
  if (!isPlainObject(service))
    throw wrongType('service', "a plain object of methods, as a class's helpers would be exposed too", service)
  const entries = Object.entries(service)
  if (entries.length > MAX_METHODS) throw rangeError(`a service may have ${MAX_METHODS} methods, not ${entries.length}`)
  const methods = entries.map(([name, method], id) => {
    if (typeof method !== 'function') throw wrongType(`service.${name}`, 'a function', method)
    return { id, name, run: method.bind(service) }
  })
  return { methods, names: encodePlain(Object.keys(service), 'the list of methods'), strays: new Strays() }
}

export class ServerSession implements FrameHandler, CallHost {
  readonly multiplexer: Multiplexer
  readonly clock: Clock
  readonly client: Client
  readonly maxBytes: number
  readonly strays: Strays | undefined
  readonly #terms: ServerTerms
  readonly #places: Places
  /** By channel. A Map would be rebuilt over and over as calls come and go. */
  readonly #calls: (ServedCall | undefined)[] = [undefined]
  /** By channel, the lanes of the calls that finished with frames still to leave. Such a call keeps its place. */
  readonly #answering = new Map<number, number>()
  /** The calls whose methods have yet to start. */
  readonly #waiting = new Queue<ServedCall>()
  #isStartingWaiting = false
  #isClosed = false

  constructor(link: Link, { peerMetadata, peerCertificate }: Client, terms: ServerTerms, clock: Clock) {
    this.multiplexer = new Multiplexer(link, this)
    this.clock = clock
    this.client = { peerMetadata, peerCertificate }
    this.maxBytes = terms.maxBytes
    this.strays = terms.maxConcurrentCalls === DEFAULT_LIMITS ? new Strays(terms.strays) : undefined
    this.#terms = terms
    this.#places = new Places(terms.maxConcurrentCalls)
    this.multiplexer.open(terms.maxBytes, [u32(terms.maxConcurrentCalls), u32(terms.names.length), terms.names])
  }

  /** The calls whose last frames have not left. */
  countUnanswered(): number {
    this.#freeAnswered()
    return this.#isClosed ? 0 : this.#places.size
  }

  /** Asks the client to close the connection when its calls have settled. */
  drain(): void {
    this.multiplexer.writer.send(CallKind.Drain, 0, CONNECTION)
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
    const { writer } = this.multiplexer
    const unsent = writer.discard(channel)
    if (unsent.length > 0) writer.send(CallKind.Failed, FailureReason.Cancelled, channel)
  }

  #accept(earlier: ServedCall | undefined, methodId: number, id: number, frame: Buffer): void {
    const method = this.#terms.methods[methodId]
    expect(method, 'it has called a method that is not listed')
    expect(!earlier && this.multiplexer.writer.queuedBytesOn(id) === 0, 'it has called on a channel in use')
    const channel = new CallChannel(this.multiplexer, id)
    const call = new ServedCall(this, channel, method, frame)
    if (this.#answering.size > 0) this.#freeAnswered(this.#places.hasRoomIn(channel.lane) ? [id] : undefined)
    // Otherwise a client that reads nothing could have any number of replies held for it.
    expect(this.#places.hasRoomIn(channel.lane), 'a call is past the limit')
    this.#places.take(channel.lane)
    this.#calls[id] = call
    this.#schedule(call)
  }

  #freeAnswered(channels: Iterable<number> = this.#answering.keys()): void {
    for (const channel of channels) {
      const lane = this.#answering.get(channel)
      if (lane === undefined || this.multiplexer.writer.queuedBytesOn(channel) > 0) continue
      this.#answering.delete(channel)
      this.#places.free(lane)
    }
  }

  /**
   * The first call of a burst starts at once. The others wait until all that has arrived has been read, so that their
   * deadlines count from now, and those that have been given up never run. A first call with a deadline waits too, as
   * the burst may have come long ago, while this thread was busy.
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
    if (this.multiplexer.writer.queuedBytesOn(id) === 0) this.#places.free(lane)
    else this.#answering.set(id, lane)
  }

  handleClose(cause: Error | undefined): void {
    const { remoteAddress } = this.multiplexer.link
    const error = errorAt(remoteAddress, 'ECONNRESET', "the caller's connection is lost", cause && { cause })
    this.#isClosed = true
    for (const call of this.#calls) call?.abort(error)
  }
}
