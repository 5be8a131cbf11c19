import { EventEmitter } from 'node:events'
import { addressesOf, deadlineOf } from '../common/checks'
import { nothing } from '../common/deadline'
import { afterAdding, emitIn } from '../common/emitters'
import { errorAt } from '../common/errors'
import { markObserved } from '../common/promises'
import { now } from '../common/timers'
import type { Address, AddressLike, CloseInfo, Deadline, ListenOptions, SecureContext } from '../common/types'
import { native } from '../runtime/native'
import { Acceptor } from './acceptor'
import type { Connection } from './connection'
import type { ConnectionState } from './connection-state'
import { ConnectionManager } from './manager'
import type { ManagerState } from './manager-state'
import { connectionSettings, dialSettings } from './settings'

/** The events of a {@link Mesh}, with their arguments. */
export interface MeshEvents {
  /** Once per connection, dialled or accepted. Those that open before there is a listener wait for one. */
  connection: [connection: Connection, peerId: string]
  disconnect: [peerId: string, info: CloseInfo]
}

/**
 * Equal processes, each listening, with exactly one connection per pair whoever dials first and however the
 * address is spelled. Members know each other by `id`, which is new at each start.
 */
export class Mesh extends EventEmitter<MeshEvents> implements AsyncDisposable {
  readonly id: string
  /** Where it listens, with the port that was picked. */
  readonly address: Address
  readonly #manager: ManagerState
  readonly #acceptor: Acceptor
  readonly #peers = new Map<string, Connection>()
  readonly #unannounced = new Map<Connection, string>()

  private constructor(manager: ManagerState, acceptor: Acceptor) {
    super()
    this.#manager = manager
    this.#acceptor = acceptor
    this.id = acceptor.member as string
    this.address = acceptor.addresses[0]
    manager.owners.add(this)
    acceptor.start({ connection: (connection, state) => this.#join(connection, state) })
  }

  /** Starts a member. The options hold for the connections that it dials, too. */
  static async listen(
    address: AddressLike | readonly AddressLike[],
    options?: ListenOptions & { manager?: ConnectionManager | undefined },
  ): Promise<Mesh> {
    // A copy of the options would lose an inherited `secret` or `admit`, such as a class's.
    const settings = connectionSettings(options, ['manager'])
    const state = ConnectionManager.stateOf(options?.manager)
    return new Mesh(state, await Acceptor.open(state, address, options, true, settings))
  }

  static {
    afterAdding(Mesh.prototype, 'connection', (mesh) => process.nextTick(() => mesh.#announce()))
  }

  /** The open connections, by member id. */
  get peers(): ReadonlyMap<string, Connection> {
    return this.#peers
  }

  #join(connection: Connection, state: ConnectionState): void {
    const peerId = state.description.member as string
    // Its 'disconnect' must come before the 'connection' of the same id.
    this.#peers.get(peerId)?.destroy(errorAt(connection.remoteAddress, 'ECONNRESET', 'the member has connected anew'))
    this.#peers.set(peerId, connection)
    this.#unannounced.set(connection, peerId)
    state.onClosed.push((info) => {
      if (this.#peers.get(peerId) === connection) this.#peers.delete(peerId)
      this.#announce()
      this.#unannounced.delete(connection)
      if (this.listenerCount('disconnect') > 0) markObserved(info.error)
      emitIn(this.#acceptor.context, this, 'disconnect', peerId, info)
    })
    state.handOut()
    this.#announce()
  }

  #announce(): void {
    for (const [connection, peerId] of this.#unannounced) {
      if (this.listenerCount('connection') === 0) return
      this.#unannounced.delete(connection)
      emitIn(this.#acceptor.context, this, 'connection', connection, peerId)
    }
  }

  /** The open connection to the member there, the one being opened, or a new one. Its own address is a RangeError. */
  async peer(
    address: AddressLike | readonly AddressLike[],
    options?: Deadline & { retry?: boolean | undefined },
  ): Promise<Connection> {
    const addresses = addressesOf(address, this.#acceptor.settings)
    const { timeoutMs = native.DIAL_TIMEOUT_MS, signal } = deadlineOf(options, 'retry')
    const dialling = dialSettings(options)
    signal?.throwIfAborted()
    const { driver, id, settings } = this.#acceptor
    const began = now()
    let member = driver.core.control.memberAt(id, addresses)
    // The member's connection may close before this thread hears that it has opened.
    for (;;) {
      if (this.#acceptor.isStopped) throw errorAt(this.address, 'ERR_CLOSED', 'the mesh is closed')
      const connection = member && this.#peers.get(member)
      if (connection) return connection
      const outcome = await driver.tasks.run(
        (core, task) => core.control.connect(task, addresses, settings, dialling, id),
        signal,
      )
      member = outcome.member as string
      dialling.timeoutMs = Math.max(0, timeoutMs - (now() - began))
    }
  }

  /** Renews certificates, for connections from now on. Open ones go on. A part that cannot be used throws, and changes nothing. */
  setSecureContext(tls: SecureContext): void {
    this.#acceptor.setSecureContext(tls)
  }

  /** Stops listening and dialling, and closes every connection gracefully. */
  async close(options?: Deadline): Promise<void> {
    await this.#acceptor.close(deadlineOf(options), false).finally(() => this.#manager.owners.delete(this))
  }

  /** `close()`, without throwing. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.close().catch(nothing)
  }
}
