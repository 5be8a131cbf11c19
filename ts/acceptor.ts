// What a listener and a mesh share: the engine's listener, its callers and its connections.
import { named } from './address'
import type { Caller, ConnectionSettings, Outcome } from './binding'
import { addressesOf } from './checks'
import { Connection } from './connection'
import type { Driver } from './driver'
import { errorAt, errorOf, type WeftError } from './errors'
import { Hold } from './hold'
import { closeAll, type Lifetime } from './lifetime'
import { settlers } from './observed'
import type { Owner } from './owner'
import { connectionSettings, listenSettings } from './settings'
import type { Address, Deadline, ListenOptions } from './types'

export interface Host {
  connection(connection: Connection, life: Lifetime): void
  rejection(error: WeftError): void
}

export class Acceptor {
  readonly driver: Driver
  readonly id: number
  readonly addresses: readonly Address[]
  readonly member: string | undefined
  readonly settings: ConnectionSettings
  isStopped = false
  readonly #owner: Owner
  readonly #admit: ListenOptions['admit']
  readonly #lives = new Set<Lifetime>()
  readonly #hold: Hold
  readonly #portsFree = settlers<void>()
  /** Why `admit` turned a caller down, if it threw. */
  readonly #admitErrors = new Map<string, unknown>()
  #host: Host | undefined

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
    this.driver.soon(() => this.#takeNews())
  }

  setRef(wantsRef: boolean): void {
    if (!this.isStopped) this.#hold.set(wantsRef)
  }

  #takeNews(): void {
    const { core } = this.driver
    for (let news = core.nextNews(this.id); news; news = core.nextNews(this.id)) {
      if (news.caller) void this.#decide(news.caller)
      else if (news.rejection) this.#host?.rejection(this.#explain(errorOf(news.rejection) as WeftError))
      else if (news.connection) this.#adopt(news.connection)
      else this.#handleClosed()
    }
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
      this.#takeNews()
    }
    try {
      if (!keepsConnections) await closeAll(this.#lives, deadline)
    } finally {
      await this.#portsFree.promise
    }
  }
}
