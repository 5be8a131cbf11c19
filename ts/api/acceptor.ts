// What a listener and a mesh share: the engine's listener, its callers and its connections.
import { AsyncResource } from 'node:async_hooks'
import type { Caller, ConnectionSettings, News, Outcome } from '../binding'
import { named } from '../common/address'
import { addressesOf } from '../common/checks'
import { errorAt, errorOf, type WeftError } from '../common/errors'
import { settlers, warnUnlessObserved } from '../common/promises'
import type { Address, Deadline, ListenOptions } from '../common/types'
import type { Driver } from '../runtime/driver'
import { Hold } from '../runtime/keep-alive'
import { Connection } from './connection'
import { closeAll, type Lifetime } from './connection-state'
import type { Owner } from './manager-state'
import { connectionSettings, listenSettings } from './settings'

export interface Host {
  connection(connection: Connection, life: Lifetime): void
  /** Returns whether anything listens for it. */
  rejection(error: WeftError): boolean
}

export class Acceptor {
  readonly driver: Driver
  readonly id: number
  readonly addresses: readonly Address[]
  readonly member: string | undefined
  readonly settings: ConnectionSettings
  /** That of the call that opened it. Its events, and its connections, start from there. */
  readonly context = new AsyncResource('WeftnetListener')
  isStopped = false
  readonly #owner: Owner
  readonly #admit: ListenOptions['admit']
  readonly #lives = new Set<Lifetime>()
  readonly #hold: Hold
  readonly #portsFree = settlers<void>()
  /** Why `admit` turned a caller down, if it threw. */
  readonly #admitErrors = new Map<string, unknown>()
  #host: Host | undefined
  #willTakeNews = false

  static async open(
    owner: Owner,
    address: unknown,
    options: ListenOptions | undefined,
    isMesh: boolean,
  ): Promise<Acceptor> {
    const [addresses, settings, listening] = [
      addressesOf(address),
      connectionSettings(options),
      listenSettings(options, isMesh),
    ]
    const admit = options?.admit?.bind(options)
    const { driver } = owner
    return new Acceptor(
      owner,
      await owner.run((ticket) => driver.core.listen(ticket, addresses, settings, listening)),
      settings,
      admit,
    )
  }

  private constructor(
    owner: Owner,
    { id, addresses, member }: Outcome,
    settings: ConnectionSettings,
    admit: ListenOptions['admit'],
  ) {
    this.#owner = owner
    this.driver = owner.driver
    this.id = id
    this.addresses = addresses.map(named)
    this.member = member
    this.settings = settings
    this.#admit = admit
    this.#hold = new Hold(this.driver)
  }

  start(host: Host): void {
    this.#host = host
    this.driver.listeners.set(this.id, () => this.#takeNews())
    this.driver.track()
    this.setRef(true)
    this.#takeNewsSoon()
  }

  setRef(wantsRef: boolean): void {
    if (!this.isStopped) this.#hold.set(wantsRef)
  }

  /**
   * Under a storm of callers there is always more, so it stops when the event loop is owed a pass. A mesh does not: its
   * dials end only after their connections have been seen.
   */
  #takeNews(takesAll = this.member !== undefined): void {
    const { core } = this.driver
    for (let news = core.nextNews(this.id); news; news = core.nextNews(this.id)) {
      this.context.runInAsyncScope(this.#handleNews, this, news)
      if (takesAll || !this.driver.isOverdue()) continue
      this.#takeNewsSoon()
      return
    }
  }

  #takeNewsSoon(): void {
    if (this.#willTakeNews) return
    this.#willTakeNews = true
    this.driver.soon(() => {
      this.#willTakeNews = false
      this.#takeNews()
    })
  }

  #handleNews({ caller, rejection, connection }: News): void {
    if (caller) void this.#decide(caller)
    else if (rejection) this.#report(this.#explain(errorOf(rejection) as WeftError))
    else if (connection) this.#adopt(connection)
    else this.#handleClosed()
  }

  /** A caller's failure is the caller's business, but this process must hear that it has run out of something. */
  #report(error: WeftError): void {
    const isHeard = this.#host?.rejection(error) === true
    if (error.code === 'EMFILE' || error.code === 'ENOMEM') warnUnlessObserved(error, () => isHeard)
  }

  async #decide({ ticket, remoteAddress, metadata }: Caller): Promise<void> {
    let isAdmitted = false
    try {
      isAdmitted = (await this.#admit?.({ remoteAddress: named(remoteAddress), metadata })) === true
    } catch (error) {
      this.#admitErrors.set(JSON.stringify(remoteAddress), error)
      this.driver.soon(() => this.driver.soon(() => this.#admitErrors.delete(JSON.stringify(remoteAddress))))
    }
    this.driver.core.decide(ticket, isAdmitted)
    this.driver.poke()
  }

  #explain(error: WeftError): WeftError {
    const key = JSON.stringify(error.address)
    if (!error.address || !this.#admitErrors.has(key)) return error
    return errorAt(error.address, error.code, '`admit` threw, so the caller was turned down', {
      cause: this.#admitErrors.get(key),
    })
  }

  #adopt(id: number): void {
    const [connection, life] = Connection.open(this.driver, id)
    this.#owner.adopt(connection, life)
    this.#lives.add(life)
    life.onClosed.push(() => this.#lives.delete(life))
    this.#host?.connection(connection, life)
  }

  #handleClosed(): void {
    this.driver.core.releaseListener(this.id)
    this.driver.listeners.delete(this.id)
    this.driver.track()
    this.#hold.set(false)
    this.#portsFree.resolve()
  }

  /** Resolves when the ports are free and, unless they are kept, the connections have closed. */
  async close(deadline: Deadline, keepsConnections: boolean): Promise<void> {
    if (!this.isStopped) {
      this.#hold.set(true)
      this.isStopped = true
      this.driver.core.stopListening(this.id)
      this.driver.poke()
      this.#takeNews(true)
    }
    try {
      if (!keepsConnections) await closeAll(this.#lives, deadline)
    } finally {
      await this.#portsFree.promise
    }
  }
}
