import { EventEmitter } from 'node:events'
import { addressesOf, deadlineOf, optionsOf } from '../common/checks'
import { nothing, watch } from '../common/deadline'
import { afterAdding, emitIn } from '../common/emitters'
import { errorAt } from '../common/errors'
import { markObserved, settlers } from '../common/promises'
import type { Address, AddressLike, CloseInfo, Deadline, ListenOptions } from '../common/types'
import { native } from '../runtime/native'
import { Acceptor } from './acceptor'
import type { Connection } from './connection'
import type { Lifetime } from './connection-state'
import { ConnectionManager } from './manager'
import type { Owner } from './manager-state'
import { dialSettings } from './settings'

const DIAL_TIMEOUT_MS = 10_000

/** The events of a {@link Mesh}, with their arguments. */
export interface MeshEvents {
  /** Once per connection, dialled or accepted. Those that open before there is a listener wait for one. */
  connection: [connection: Connection, peerId: string]
  disconnect: [peerId: string, info: CloseInfo]
}

/** One dial, which lasts while any call waits for it. */
interface Attempt {
  outcome: Promise<string>
  abort: AbortController
  callers: number
}

/**
 * Equal processes, each listening, with exactly one connection per pair whoever dials first and however the
 * address is spelled. Members know each other by `id`, which is new at each start.
 */
export class Mesh extends EventEmitter<MeshEvents> implements AsyncDisposable {
  readonly id: string
  /** Where it listens, with the port that was picked. */
  readonly address: Address
  readonly #owner: Owner
  readonly #acceptor: Acceptor
  readonly #peers = new Map<string, Connection>()
  /** Who was found at each address. */
  readonly #found = new Map<string, string>()
  readonly #attempts = new Map<string, Attempt>()
  readonly #unannounced = new Map<Connection, string>()

  private constructor(owner: Owner, acceptor: Acceptor) {
    super()
    this.#owner = owner
    this.#acceptor = acceptor
    this.id = acceptor.member as string
    this.address = acceptor.addresses[0]
    owner.servers.add(this)
    acceptor.start({ connection: (connection, life) => this.#join(connection, life), rejection: () => false })
  }

  /** Starts a member. The options hold for the connections that it dials, too. */
  static async listen(
    address: AddressLike | readonly AddressLike[],
    options?: ListenOptions & { manager?: ConnectionManager | undefined },
  ): Promise<Mesh> {
    const { manager, ...listening } = optionsOf(options)
    const owner = ConnectionManager.ownerOf(manager)
    return new Mesh(owner, await Acceptor.open(owner, address, listening, true))
  }

  static {
    afterAdding(Mesh.prototype, 'connection', (mesh) => process.nextTick(() => mesh.#announce()))
  }

  /** The open connections, by member id. */
  get peers(): ReadonlyMap<string, Connection> {
    return this.#peers
  }

  #join(connection: Connection, life: Lifetime): void {
    const peerId = life.description.member as string
    // Its 'disconnect' must come before the 'connection' of the same id.
    this.#peers.get(peerId)?.destroy(errorAt(connection.remoteAddress, 'ECONNRESET', 'the member has connected anew'))
    this.#peers.set(peerId, connection)
    this.#unannounced.set(connection, peerId)
    life.onClosed.push((info) => {
      if (this.#peers.get(peerId) === connection) this.#peers.delete(peerId)
      for (const [address, found] of this.#found) if (!this.#peers.has(found)) this.#found.delete(address)
      this.#announce()
      this.#unannounced.delete(connection)
      if (this.listenerCount('disconnect') > 0) markObserved(info.error)
      emitIn(this.#acceptor.context, this, 'disconnect', peerId, info)
    })
    life.handOut()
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
    const addresses = addressesOf(address)
    const { timeoutMs = DIAL_TIMEOUT_MS, signal } = deadlineOf(options, 'retry')
    const { retry = false } = dialSettings(options)
    const key = JSON.stringify(addresses)
    signal?.throwIfAborted()
    const late = settlers<string>()
    late.promise.catch(nothing)
    const stopWatching = watch(
      { timeoutMs, signal },
      native.parseAddress(addresses[0]),
      'reach the member',
      late.reject,
    )
    try {
      for (let peerId = this.#found.get(key); ; peerId = await this.#share(key, addresses, retry, late.promise)) {
        if (this.#acceptor.isStopped) throw errorAt(this.address, 'ERR_CLOSED', 'the mesh is closed')
        const connection = this.#peers.get(peerId ?? '')
        if (!connection) continue
        this.#found.set(key, peerId as string)
        return connection
      }
    } finally {
      stopWatching()
    }
  }

  async #share(
    address: string,
    addresses: ReturnType<typeof addressesOf>,
    retry: boolean,
    late: Promise<string>,
  ): Promise<string> {
    const key = `${retry} ${address}`
    const attempt = this.#attempts.get(key) ?? this.#dial(addresses, retry)
    this.#attempts.set(key, attempt)
    attempt.callers++
    try {
      return await Promise.race([attempt.outcome, late])
    } finally {
      if (--attempt.callers === 0) {
        this.#attempts.delete(key)
        attempt.abort.abort()
      }
    }
  }

  #dial(addresses: ReturnType<typeof addressesOf>, retry: boolean): Attempt {
    const { driver, id, settings } = this.#acceptor
    const abort = new AbortController()
    const start = (ticket: number) =>
      driver.core.connect(ticket, addresses, settings, { timeoutMs: Infinity, retry }, id)
    return { outcome: driver.run(start, abort.signal).then(({ member }) => member as string), abort, callers: 0 }
  }

  /** Stops listening and dialling, and closes every connection gracefully. */
  async close(options?: Deadline): Promise<void> {
    const closing = this.#acceptor.close(deadlineOf(options), false)
    for (const { abort } of this.#attempts.values())
      abort.abort(errorAt(this.address, 'ERR_CLOSED', 'the mesh is closed'))
    await closing.finally(() => this.#owner.servers.delete(this))
  }

  /** `close()`, without throwing. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.close().catch(nothing)
  }
}
