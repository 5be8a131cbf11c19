import { EventEmitter } from 'node:events'
import { deadlineAmong, deadlineOf, flag, optional, optionsOf, refuseUnknown, text, wrongType } from '../common/checks'
import { UNREF_CLOCK } from '../common/clock'
import { nothing } from '../common/deadline'
import { CALL, isTraced } from '../common/diagnostics'
import { emitIfHeard, emitSafely } from '../common/emitters'
import { errorAt, type WeftError } from '../common/errors'
import { deferred } from '../common/promises'
import type { Address, ConnectOptions, Deadline, SecureContext } from '../common/types'
import { Balancer } from '../rpc/balancer'
import type { CallContext } from '../rpc/call-context'
import { type CallCounts, noCalls } from '../rpc/call-counts'
import { type CallTerms, type ClientCall, isAborted } from '../rpc/client-call'
import { closeSource } from '../rpc/sources'
import { checkHeaders, encodeHeaders, type Headers, isAsyncIterable } from '../rpc/wire'
import { releaseLent } from '../values/lend'
import { closeBy } from './closing'
import { Pattern, type PatternOptions, patternOptions, type Rails, type Shared } from './options'
import { PatternDialler } from './pattern-dialler'
import type { Peer } from './peer-set'

/** Settings for one call. */
export interface CallOptions extends Deadline {
  /** For trace context and the like. Up to 8 KiB. */
  headers?: Record<string, string> | undefined
  /**
   * If its connection is lost before any streamed item has moved, run it again, up to 3 times. Otherwise a call runs at
   * most once.
   */
  idempotent?: boolean | undefined
  /** The call that this one serves. This one ends when that is cancelled, and has no more time than that has left. */
  parent?: CallContext | undefined
}

/** Settings for an {@link RpcClient}. */
export interface ClientOptions extends Shared<ConnectOptions> {
  /** Sent with every call, below the call's own. A function is asked for each call. */
  headers?: Record<string, string> | (() => Record<string, string>) | undefined
}

/** One server, as its client sees it. The counts go on across the server's connections. */
export interface ServerStats extends CallCounts {
  address: Address
  isConnected: boolean
  /** It is connected, and has not said `setReady(false)`. */
  isReady: boolean
  /** Why it is not connected. */
  lastError?: WeftError
}

type ResultOf<F> = F extends (...args: never[]) => infer Result ? Awaited<Result> : never
type ItemOf<F> = ResultOf<F> extends AsyncIterable<infer Item> ? Item : unknown
/** A method that only throws returns `never`, and is no stream. */
type IsStream<F> =
  unknown extends ResultOf<F>
    ? boolean
    : [ResultOf<F>] extends [never]
      ? false
      : ResultOf<F> extends AsyncIterable<unknown>
        ? true
        : false
type NameOf<S, Streams> = { [M in keyof S & string]: Streams extends IsStream<S[M]> ? M : never }[keyof S & string]
type ArgumentsOf<F> = F extends (...args: infer Given) => unknown
  ? Given extends []
    ? [request?: undefined, options?: CallOptions]
    : undefined extends Given[0]
      ? [request?: Given[0], options?: CallOptions]
      : [request: Given[0], options?: CallOptions]
  : never
type AnyService = Record<string, (request: unknown) => unknown>

const CALL_OPTIONS = ['timeoutMs', 'signal', 'headers', 'idempotent', 'parent']
const NO_TERMS: CallTerms = {}

function signalsOf(signal: AbortSignal | undefined, parent: CallContext | undefined): AbortSignal[] | undefined {
  if (!parent) return signal && [signal]
  return signal ? [signal, parent.signal] : [parent.signal]
}

function parentOf(value: unknown): CallContext {
  const parent = value as CallContext | null
  if (typeof parent?.timeLeftMs === 'function' && parent.signal) return parent
  throw wrongType('parent', 'the context of the call that is being served', value)
}

function termsOf(options: unknown, headers: Uint8Array | undefined): CallTerms {
  const given = optionsOf(options)
  refuseUnknown(given, CALL_OPTIONS)
  const { timeoutMs, signal } = deadlineAmong(given)
  const parent = given.parent === undefined ? undefined : parentOf(given.parent)
  const timeLeftMs = parent ? Math.floor(parent.timeLeftMs()) : Infinity
  return {
    timeoutMs: timeLeftMs < (timeoutMs ?? Infinity) ? timeLeftMs : timeoutMs,
    signals: signalsOf(signal, parent),
    isIdempotent: optional(given, 'idempotent', flag),
    headers,
  }
}

function defaultHeadersOf(_: string, value: unknown): () => Headers {
  if (typeof value === 'function') return () => checkHeaders(value())
  const headers = { ...checkHeaders(value) }
  return () => headers
}

/** A stream whose first step throws. */
async function* failing(error: unknown): AsyncGenerator<never> {
  yield await Promise.reject(error)
}

/**
 * Calls run side by side: a large, slow, unread or abandoned one holds up no other. Each goes to a ready server with few
 * under way. A server that fails its calls quickly gets no more than its equal share, and a slow one gets less. Lost servers are
 * redialled until `close`. With none connected, a call waits for one until its deadline, or for 10,000 ms if it has none.
 *
 * 'dialError' tells of a redial or lookup that failed for another reason than the last. With no listener, a refusal such as
 * ERR_AUTH is a process warning.
 *
 * A request, reply or item is a value: undefined, null, a boolean, number, bigint (128 bits), string, Date, array, plain
 * object, Map, Set, ArrayBuffer, typed array or Buffer. It is taken as it stands when it is passed or returned, unless it is lent.
 *
 * A call rejects with
 * - ERR_REMOTE if the method threw, or its reply cannot be sent: `cause` is a `RemoteError`, with that error's `name`,
 *   `message`, `code` and `details`;
 * - ERR_OVERLOADED if it has not run, as the server holds too many of the method's calls, such as given-up ones that still run;
 * - ERR_NO_METHOD if there is none of that name, or it streams where `call` was used, or the reverse;
 * - ERR_UNAVAILABLE if it was never sent, as no server was connected in time: `cause` is the last dial's error;
 * - ETIMEDOUT if its own deadline passed otherwise;
 * - ECONNRESET if its connection was lost, and it may have run. A call that had not left goes to another connection.
 *
 * @example
 * const client = await RpcClient.connect<typeof service>('127.0.0.1:9000')
 * const sum = await client.call('add', [1, 2])
 */
export class RpcClient<S = AnyService>
  extends EventEmitter<{ connect: [server: Address]; disconnect: [server: Address]; dialError: [error: WeftError] }>
  implements AsyncDisposable
{
  readonly #owners: PatternOptions['manager']['owners']
  readonly #dialler: PatternDialler
  readonly #balancer: Balancer
  readonly #defaultHeaders: (() => Headers) | undefined
  readonly #totals = new WeakMap<Peer, CallCounts>()
  #closing: Promise<void> | undefined
  #onIdle = nothing

  private constructor(to: unknown, options: PatternOptions) {
    super()
    this.#owners = options.manager.owners
    this.#balancer = new Balancer(UNREF_CLOCK, {
      lastError: () =>
        this.#dialler.peers.isEmpty ? new Error('the list of servers is empty') : this.#dialler.lastError,
      handleBusy: (isBusy) => {
        this.#dialler.setBusy(isBusy)
        if (!isBusy) this.#onIdle()
      },
    })
    this.#defaultHeaders = optional(options.options, 'headers', defaultHeadersOf)
    this.#dialler = new PatternDialler(to, options, {
      listName: 'servers',
      startSession: (link, peer, observer) =>
        this.#balancer.addSession(link, options.maxBytes, observer, this.#totalsOf(peer)),
      announce: (event, server) => emitSafely(this, event, server),
      announceDialError: (error) => emitIfHeard(this, 'dialError', error),
    })
  }

  /**
   * Resolves once one server is connected. The 'connect' event is for later connections.
   *
   * In `{ servers }`, a host name stands for every address that it has. It is looked up again every 5 s, and after a failure. A
   * failed lookup keeps the servers that are known. Two addresses of one server count once.
   */
  static async connect<S = AnyService>(
    to: Rails | { servers: readonly Rails[] },
    options?: ClientOptions,
  ): Promise<RpcClient<S>> {
    const checked = patternOptions(options, Pattern.Calls, ['headers'])
    const client = new RpcClient<S>(to, checked)
    await client.#dialler.connect()
    client.#owners.add(client)
    return client
  }

  /** For a method that returns a value. */
  call<M extends NameOf<S, false>>(method: M, ...args: ArgumentsOf<S[M]>): Promise<ResultOf<S[M]>>
  call(method: string, request?: unknown, options?: CallOptions): Promise<unknown> {
    try {
      const call = this.#prepare(method, request, false, options)
      const reply = call.reply()
      this.#balancer.start(call)
      return reply
    } catch (error) {
      return Promise.reject(error)
    }
  }

  /** For a method that returns an async iterable. The call starts at once, and `break` cancels it. */
  stream<M extends NameOf<S, true>>(method: M, ...args: ArgumentsOf<S[M]>): AsyncIterableIterator<ItemOf<S[M]>>
  stream(method: string, request?: unknown, options?: CallOptions): AsyncIterableIterator<unknown> {
    try {
      const call = this.#prepare(method, request, true, options)
      const items = call.replyItems()
      this.#balancer.start(call)
      return items
    } catch (error) {
      return failing(error)
    }
  }

  #prepare(method: string, request: unknown, expectsStream: boolean, options: CallOptions | undefined): ClientCall {
    if (!isTraced(CALL))
      return this.#balancer.prepare(method, request, expectsStream, this.#check(method, request, options))
    const [context, outcome] = [{ method, request, headers: { ...options?.headers } }, deferred<unknown>()]
    let prepared!: { call: ClientCall } | { error: unknown }
    // A subscriber to `start` may add headers, so the call is prepared inside the trace.
    const prepare = async () => {
      try {
        const terms = this.#check(method, request, options, context.headers)
        prepared = { call: this.#balancer.prepare(method, request, expectsStream, terms) }
        prepared.call.outcome = outcome
      } catch (error) {
        prepared = { error }
        outcome.reject(error)
      }
      return outcome.promise
    }
    CALL.tracePromise(prepare, context).catch(nothing)
    if ('error' in prepared) throw prepared.error
    return prepared.call
  }

  /** If it throws, it has let go of the request. */
  #check(method: string, request: unknown, options: CallOptions | undefined, tracedHeaders?: Headers): CallTerms {
    try {
      text('method', method)
      const headers = this.#encodeHeaders(options?.headers, tracedHeaders)
      const terms = options === undefined && !headers ? NO_TERMS : termsOf(options, headers)
      const aborted = terms.signals?.find(isAborted)
      if (aborted) throw aborted.reason
      if (this.#closing) throw errorAt(this.#balancer.address, 'ERR_CLOSED', 'the client is closed')
      return terms
    } catch (error) {
      if (isAsyncIterable(request)) void closeSource(request)
      else releaseLent(request)
      throw error
    }
  }

  /** `traced` is the copy of the call's own headers that tracing subscribers may have changed. */
  #encodeHeaders(own: unknown, traced: Headers | undefined): Uint8Array | undefined {
    const defaults = this.#defaultHeaders?.()
    if (!defaults && !traced) return own === undefined ? undefined : encodeHeaders(own)
    const checked = own === undefined ? undefined : checkHeaders(own)
    return encodeHeaders({ ...defaults, ...(traced ?? checked) })
  }

  /**
   * Dials the new ones. One that is left out finishes its calls and is then closed, so no call fails. A host name stands for every
   * address that it has. With an empty list, calls wait as they do while no server is connected.
   */
  setServers(servers: readonly Rails[]): void {
    this.#dialler.setPeers(servers)
  }

  #totalsOf(peer: Peer): CallCounts {
    const totals = this.#totals.get(peer) ?? noCalls()
    this.#totals.set(peer, totals)
    return totals
  }

  /** `waiting` is the number of calls that no server has been given yet. A server that was left out is listed while it has calls. */
  stats(): { waiting: number; servers: ServerStats[] } {
    const servers = new Map<CallCounts, ServerStats>()
    for (const peer of this.#dialler.peers.peers()) {
      const { address, lastError } = peer
      const totals = this.#totalsOf(peer)
      const why = lastError && { lastError: lastError as WeftError }
      servers.set(totals, { address, isConnected: false, isReady: false, ...totals, ...why })
    }
    for (const session of this.#balancer.sessions) {
      const { totals, isInUse, multiplexer } = session
      const { running, waiting } = session.count()
      if (running + waiting === 0 && !isInUse) continue
      const address = multiplexer.link.remoteAddress
      const server = servers.get(totals) ?? { address, isConnected: true, isReady: false, ...totals }
      server.running += running
      server.waiting += waiting
      server.isConnected ||= isInUse
      server.isReady ||= isInUse && session.isReady
      servers.set(totals, server)
    }
    return { waiting: this.#balancer.waitingCount, servers: [...servers.values()] }
  }

  /**
   * The methods of a connected server, for `weftnet info`.
   * @internal
   */
  static methodsAt(client: RpcClient): string[] {
    return [...client.#balancer.sessions].find(({ isInUse }) => isInUse)?.methods ?? []
  }

  /** Renews certificates, for connections from now on. Open ones go on. A part that cannot be used throws, and changes nothing. */
  setSecureContext(tls: SecureContext): void {
    this.#dialler.setSecureContext(tls)
  }

  /**
   * Takes no new calls, and waits for those under way. At the deadline, by default 10,000 ms in all, the rest reject
   * with ERR_CLOSED, and it resolves.
   */
  async close(options?: Deadline): Promise<void> {
    const deadline = deadlineOf(options)
    const { address } = this.#balancer
    this.#closing ??= this.#closeWhenIdle()
    await closeBy(this.#closing, deadline, address, (cause) => {
      const reason = errorAt(address, 'ERR_CLOSED', 'the client was closed before the call had finished', { cause })
      void this.#dialler.stop()
      this.#balancer.failAll(reason)
      this.#dialler.destroy(reason)
    })
    this.#owners.delete(this)
  }

  async #closeWhenIdle(): Promise<void> {
    const idle = deferred<void>()
    this.#onIdle = idle.resolve
    if (this.#balancer.unsettledCalls > 0) await idle.promise
    const closed = this.#dialler.stop()
    this.#dialler.finish()
    await closed
  }

  /** Lets the client keep the process alive, as it does by default. */
  ref(): this {
    this.#dialler.setRef(true)
    return this
  }

  /** Lets the process exit while no call is under way. */
  unref(): this {
    this.#dialler.setRef(false)
    return this
  }

  /** `close()`, without throwing. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.close().catch(nothing)
  }
}
