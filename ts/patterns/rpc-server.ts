import { EventEmitter } from 'node:events'
import type { Acceptor } from '../api/acceptor'
import { deadlineOf, flag, integer, optional, wrongType } from '../common/checks'
import { UNREF_CLOCK } from '../common/clock'
import { nothing } from '../common/deadline'
import { errorAt, rangeError, type WeftError } from '../common/errors'
import type { Address, Deadline, ListenOptions, SecureContext } from '../common/types'
import type { CallCounts } from '../rpc/call-counts'
import { type BoundMethod, methodTableOf } from '../rpc/method-table'
import type { Middleware } from '../rpc/middleware'
import { DEFAULT_LIMITS, MAX_CONCURRENT_CALLS } from '../rpc/places'
import { ServerSession, type ServerTerms } from '../rpc/server-session'
import { closeBy } from './closing'
import { Pattern, type PatternOptions, patternOptions, type Rails, type Shared } from './options'
import { PatternListener } from './pattern-listener'
import type { Service } from './service'

/** Settings for an {@link RpcServer}. */
export interface ServeOptions extends Shared<ListenOptions> {
  /**
   * How many methods may run for one connection, from 1 to 65,536. Further calls wait at the caller. Without it, each method has
   * a limit of its own, so that none shuts out another: 1,024 calls and 65,536 open streams. A call that its caller has given up
   * then no longer counts.
   */
  maxConcurrentCalls?: number | undefined
  /** Runs around every call, outermost first. */
  use?: readonly Middleware[] | undefined
}

function middlewareOf(name: string, value: unknown): Middleware[] | undefined {
  if (!Array.isArray(value)) throw wrongType(name, 'an array of functions', value)
  for (const [index, layer] of value.entries())
    if (typeof layer !== 'function') throw wrongType(`${name}[${index}]`, 'a function', layer)
  return value.length > 0 ? [...value] : undefined
}

/**
 * Serves a service's methods to any number of {@link RpcClient}s. 'rejected' tells of a caller that failed its handshake.
 *
 * @example
 * const server = await RpcServer.listen('0.0.0.0:9000', { add: ([a, b]: [number, number]) => a + b })
 */
export class RpcServer extends EventEmitter<{ rejected: [error: WeftError] }> implements AsyncDisposable {
  /** Where it listens, with the port that was picked. */
  readonly address: Address
  /** The address of each rail. */
  readonly addresses: readonly Address[]
  readonly #owners: PatternOptions['manager']['owners']
  readonly #listener: PatternListener<ServerSession>
  #closing: Promise<void> | undefined
  #abortedCalls = 0
  readonly #methods: readonly BoundMethod[]
  #isReady = true

  private constructor({ manager }: PatternOptions, acceptor: Acceptor, terms: ServerTerms) {
    super()
    this.#methods = terms.methods
    this.addresses = acceptor.addresses
    this.address = acceptor.addresses[0]
    this.#owners = manager.owners.add(this)
    this.#listener = new PatternListener(
      acceptor,
      this,
      (link) => new ServerSession(link, link.connection, terms, UNREF_CLOCK, this.#isReady),
    )
  }

  /** Listens. Several addresses are the rails of one server. */
  static async listen<S extends Service<S>>(address: Rails, service: S, options?: ServeOptions): Promise<RpcServer> {
    const checked = patternOptions(options, Pattern.Calls, ['maxConcurrentCalls', 'use'])
    const middleware = optional(checked.options, 'use', middlewareOf)
    const limit = optional(checked.options, 'maxConcurrentCalls', integer)
    if (limit !== undefined && (limit < 1 || limit > MAX_CONCURRENT_CALLS))
      throw rangeError(`maxConcurrentCalls must be from 1 to ${MAX_CONCURRENT_CALLS}, not ${limit}`)
    const terms = {
      ...methodTableOf(service),
      middleware,
      maxConcurrentCalls: limit ?? DEFAULT_LIMITS,
      maxBytes: checked.maxBytes,
    }
    return new RpcServer(checked, await PatternListener.listen(address, checked), terms)
  }

  /**
   * While it is false, clients that have a ready server send it no new call, and `weftnet probe` exits 1. It starts true. No
   * caller is let in until the event loop's next turn after `listen`, so a server can be unready from its first caller on.
   */
  setReady(isReady: boolean): void {
    if (flag('isReady', isReady) === this.#isReady) return
    this.#isReady = isReady
    for (const session of this.#listener.sessions.keys()) session.sendReady(isReady)
  }

  /** Its open connections, and each method's calls since it began to listen. */
  stats(): { clients: number; methods: Record<string, CallCounts> } {
    const methods = Object.fromEntries(this.#methods.map(({ name, counts }) => [name, { ...counts }]))
    return { clients: this.#listener.sessions.size, methods }
  }

  /** Renews certificates, for connections from now on. Open ones go on. A part that cannot be used throws, and changes nothing. */
  setSecureContext(tls: SecureContext): void {
    this.#listener.acceptor.setSecureContext(tls)
  }

  /**
   * Takes no new calls, and waits for those under way. Clients with another server see no call fail. At the deadline, by
   * default 10,000 ms in all, it aborts the rest, and their callers get ECONNRESET. `abortedCalls` is how many those
   * were. If the default deadline has cost any call, that is also a process warning.
   */
  async close(options?: Deadline): Promise<{ abortedCalls: number }> {
    const deadline = deadlineOf(options)
    const listener = this.#listener
    this.#closing ??= listener.close(() => {
      for (const session of listener.sessions.keys()) session.drain()
    })
    await closeBy(this.#closing, deadline, this.address, (cause) => {
      for (const session of listener.sessions.keys()) this.#abortedCalls += session.countUnanswered()
      listener.destroySessions(errorAt(this.address, 'ERR_CLOSED', 'the server has closed', { cause }))
      if (this.#abortedCalls === 0 || deadline.timeoutMs !== undefined || deadline.signal?.aborted) return
      const advice = 'give `close` a longer timeoutMs to let them finish'
      process.emitWarning(
        `the server at ${this.address} has aborted ${this.#abortedCalls} of its calls; ${advice}`,
        'WeftWarning',
      )
    })
    this.#owners.delete(this)
    return { abortedCalls: this.#abortedCalls }
  }

  /** Lets the server keep the process alive, as it does by default. */
  ref(): this {
    this.#listener.setRef(true)
    return this
  }

  /** Lets the process exit while it listens or has clients. */
  unref(): this {
    this.#listener.setRef(false)
    return this
  }

  /** `close()`, without throwing. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.close().then(nothing, nothing)
  }
}
