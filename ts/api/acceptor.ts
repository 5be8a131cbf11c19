// What a listener and a mesh share: the engine's listener, its callers and its connections.
import { AsyncResource } from 'node:async_hooks'
import { X509Certificate } from 'node:crypto'
import type { Caller, ConnectionSettings, ListenerEvent, Outcome } from '../binding'
import { named } from '../common/address'
import { addressesOf } from '../common/checks'
import { emitIfHeard } from '../common/emitters'
import { errorAt, errorOf, type WeftError } from '../common/errors'
import { deferred, warnUnlessObserved } from '../common/promises'
import type { Address, Deadline, ListenOptions } from '../common/types'
import type { Calls } from '../runtime/calls'
import type { Driver } from '../runtime/driver'
import { KeepAlive } from '../runtime/keep-alive'
import { Connection } from './connection'
import { type ConnectionState, closeAll } from './connection-state'
import type { ManagerState } from './manager-state'
import { connectionSettings, listenSettings, renewedParts } from './settings'

export interface AcceptHandler {
  connection(connection: Connection, state: ConnectionState): void
  /** Emits 'rejected'. */
  emitter?: object | undefined
}

export class Acceptor {
  readonly driver: Driver
  readonly id: number
  readonly addresses: readonly Address[]
  readonly member: string | undefined
  settings: ConnectionSettings
  /** That of the call that opened it. Its events, and its connections, start from there. */
  readonly context = new AsyncResource('WeftnetListener')
  isStopped = false
  readonly #manager: ManagerState
  readonly #admit: ListenOptions['admit']
  readonly #states = new Set<ConnectionState>()
  readonly #keepAlive: KeepAlive
  readonly #portsFree = deferred<void>()
  /** Why `admit` turned a caller down, if it threw. */
  readonly #admitErrors = new Map<string, unknown>()
  #handler: AcceptHandler | undefined
  #willTakeEvents = false
  #isClosed = false

  static async open(
    manager: ManagerState,
    address: unknown,
    options: ListenOptions | undefined,
    isMesh: boolean,
    settings = connectionSettings(options),
  ): Promise<Acceptor> {
    const [addresses, listening] = [addressesOf(address, options), listenSettings(options, isMesh)]
    const admit = options?.admit?.bind(options)
    const outcome = await manager.run((core, task) => core.control.listen(task, addresses, settings, listening))
    return new Acceptor(manager, outcome, settings, admit)
  }

  private constructor(
    manager: ManagerState,
    { id, addresses, member }: Outcome,
    settings: ConnectionSettings,
    admit: ListenOptions['admit'],
  ) {
    this.#manager = manager
    this.driver = manager.driver
    this.id = id as number
    this.addresses = addresses.map(named)
    this.member = member
    this.settings = settings
    this.#admit = admit
    this.#keepAlive = new KeepAlive(this.driver)
  }

  start(handler: AcceptHandler): void {
    this.#handler = handler
    this.driver.addListener(this.id, () => this.#takeEvents())
    this.setRef(true)
    this.#takeEventsSoon()
  }

  setRef(wantsRef: boolean): void {
    if (!this.isStopped) this.#keepAlive.set(wantsRef)
  }

  setSecureContext(tls: unknown): void {
    const parts = renewedParts(this.settings.tls, tls)
    // A timer that renews certificates may outlive the listener.
    if (this.isStopped) return
    this.driver.core.control.renewCertificates(this.id, parts)
    this.settings = { ...this.settings, tls: parts }
  }

  /**
   * Under a storm of callers there is always more, so it stops when it should yield to the event loop. A mesh does not: its
   * dials end only after their connections have been seen.
   */
  #takeEvents(takesAll = this.member !== undefined): void {
    const { core } = this.driver
    for (let event = core.control.nextListenerEvent(this.id); event; event = core.control.nextListenerEvent(this.id)) {
      this.context.runInAsyncScope(this.#handleEvent, this, event)
      if (takesAll || !this.driver.shouldYield()) continue
      this.#takeEventsSoon()
      return
    }
  }

  #takeEventsSoon(): void {
    if (this.#willTakeEvents) return
    this.#willTakeEvents = true
    this.driver.soon(() => {
      this.#willTakeEvents = false
      this.#takeEvents()
    })
  }

  #handleEvent({ caller, rejection, connection }: ListenerEvent): void {
    if (caller) void this.#decide(caller)
    else if (rejection) this.#report(this.#explain(errorOf(rejection) as WeftError))
    else if (connection) this.#adopt(connection)
    else this.#handleClosed()
  }

  /** A caller's failure is the caller's business, but this process must hear that it has run out of something. */
  #report(error: WeftError): void {
    const emitter = this.#handler?.emitter
    const isHeard = emitter !== undefined && emitIfHeard(emitter, 'rejected', error)
    if (error.code === 'EMFILE' || error.code === 'ENOMEM') warnUnlessObserved(error, () => isHeard)
  }

  async #decide({ handshake, remoteAddress, metadata, certificate }: Caller): Promise<void> {
    let isAdmitted = false
    try {
      const proved = certificate && { certificate: new X509Certificate(certificate) }
      isAdmitted = (await this.#admit?.({ remoteAddress: named(remoteAddress), metadata, ...proved })) === true
    } catch (error) {
      this.#admitErrors.set(JSON.stringify(remoteAddress), error)
      this.driver.soon(() => this.driver.soon(() => this.#admitErrors.delete(JSON.stringify(remoteAddress))))
    }
    this.driver.update((core) => core.control.decide(handshake, isAdmitted))
  }

  #explain(error: WeftError): WeftError {
    const key = JSON.stringify(error.address)
    if (!error.address || !this.#admitErrors.has(key)) return error
    return errorAt(error.address, error.code, '`admit` threw, so the caller was turned down', {
      cause: this.#admitErrors.get(key),
    })
  }

  #adopt(id: number): void {
    const [connection, state] = Connection.open(this.driver, id)
    this.#manager.adopt(connection, state, this.settings)
    this.#states.add(state)
    state.onClosed.push(() => this.#states.delete(state))
    this.#handler?.connection(connection, state)
  }

  #handleClosed(): void {
    this.#isClosed = true
    this.driver.releaseListener(this.id)
    this.#keepAlive.set(false)
    this.#portsFree.resolve()
  }

  /** Takes no more connections. Resolves when the ports are free, which those that can resume put off until they have closed. */
  drain(): Promise<void> {
    this.#stop((core) => core.control.drainListener(this.id))
    return this.#portsFree.promise
  }

  #stop(inEngine: (core: Calls) => void): void {
    if (this.#isClosed) return
    this.#keepAlive.set(true)
    this.isStopped = true
    this.driver.update(inEngine)
    this.#takeEvents(true)
  }

  /** Resolves when the ports are free and, unless they are kept, the connections have closed. */
  async close(deadline: Deadline, keepsConnections: boolean): Promise<void> {
    if (keepsConnections) this.#stop((core) => core.control.stopListening(this.id))
    else void this.drain()
    try {
      if (!keepsConnections) await closeAll(this.#states, deadline)
    } finally {
      await this.#portsFree.promise
    }
  }
}
