// A server's connection to one client: starts its calls, and passes its frames on to them.
import { wrongType } from '../common/checks'
import { errorAt, rangeError } from '../common/errors'
import type { Clock, Link } from '../frames/link'
import { type FrameHandler, Multiplexer } from '../frames/multiplexer'
import { CONNECTION, expect, u32 } from '../frames/wire'
import { encodePlain } from '../values/encode'
import { isPlainObject } from '../values/snapshot'
import { CallChannel } from './call-channel'
import { type BoundMethod, type CallHost, type Client, ServedCall } from './served-call'
import { CallKind, FailureReason, MAX_CALL_OVERHEAD, MAX_METHODS } from './wire'

/** What all of a server's connections share. */
export interface ServerTerms {
  readonly methods: readonly BoundMethod[]
  /** The methods' names, encoded. */
  readonly names: Uint8Array
  readonly maxConcurrentCalls: number
  readonly maxBytes: number
}

export function methodsOf(service: unknown): Pick<ServerTerms, 'methods' | 'names'> {
  if (!isPlainObject(service))
    throw wrongType('service', "a plain object of methods, as a class's helpers would be exposed too", service)
  const entries = Object.entries(service)
  if (entries.length > MAX_METHODS) throw rangeError(`a service may have ${MAX_METHODS} methods, not ${entries.length}`)
  const methods = entries.map(([name, method]) => {
    if (typeof method !== 'function') throw wrongType(`service.${name}`, 'a function', method)
    return { name, run: method.bind(service) }
  })
  return { methods, names: encodePlain(Object.keys(service), 'the list of methods') }
}

export class ServerSession implements FrameHandler, CallHost {
  readonly multiplexer: Multiplexer
  readonly clock: Clock
  readonly client: Client
  readonly maxBytes: number
  readonly #terms: ServerTerms
  /** By channel. A Map would be rebuilt over and over as calls come and go. */
  readonly #calls: (ServedCall | undefined)[] = [undefined]

  constructor(link: Link, { peerMetadata, peerCertificate }: Client, terms: ServerTerms, clock: Clock) {
    this.multiplexer = new Multiplexer(link, this)
    this.clock = clock
    this.client = { peerMetadata, peerCertificate }
    this.maxBytes = terms.maxBytes
    this.#terms = terms
    this.multiplexer.open(terms.maxBytes, [u32(terms.maxConcurrentCalls), u32(terms.names.length), terms.names])
  }

  /** Asks the client to close the connection when its calls have settled. */
  drain(): void {
    this.multiplexer.writer.send(CallKind.Drain, 0, CONNECTION)
  }

  maxBytesOf(kind: number): number | undefined {
    if (kind === CallKind.Call) return this.maxBytes + MAX_CALL_OVERHEAD
    return kind === CallKind.Item ? this.maxBytes : undefined
  }

  handleOpen(): void {}

  handleFrame(kind: number, argument: number, channel: number, body: Buffer): void {
    expect(channel !== CONNECTION && channel <= this.#terms.maxConcurrentCalls, 'a call is past the limit')
    const call = this.#calls[channel]
    if (kind === CallKind.Call) this.#start(call, argument, channel, body)
    else if (call) call.handleFrame(kind, argument, body)
    else if (kind === CallKind.Cancel) this.#withdrawReply(channel)
  }

  /** The method has finished, but some of what it gave may have yet to leave. */
  #withdrawReply(channel: number): void {
    const { writer } = this.multiplexer
    const unsent = writer.discard(channel)
    if (unsent.length > 0) writer.send(CallKind.Failed, FailureReason.Cancelled, channel)
  }

  #start(earlier: ServedCall | undefined, methodId: number, channel: number, frame: Buffer): void {
    const method = this.#terms.methods[methodId]
    expect(method, 'it has called a method that is not listed')
    // Otherwise a client that reads nothing could have any number of replies held for it.
    expect(!earlier && this.multiplexer.writer.queuedBytesOn(channel) === 0, 'it has called on a channel in use')
    // Calls that have come together are answered together.
    const hasMore = this.multiplexer.hasUnread
    if (hasMore) this.multiplexer.link.cork()
    const call = new ServedCall(this, new CallChannel(this.multiplexer, channel))
    this.#calls[channel] = call
    call.start(method, frame)
    // An async method that has returned at once has its result taken before the next can change it.
    if (hasMore && this.#calls[channel]) this.multiplexer.deferFrames()
  }

  handleFinished(channel: number): void {
    this.#calls[channel] = undefined
  }

  handleClose(cause: Error | undefined): void {
    const { remoteAddress } = this.multiplexer.link
    const error = errorAt(remoteAddress, 'ECONNRESET', "the caller's connection is lost", cause && { cause })
    for (const call of this.#calls) call?.abort(error)
  }
}
