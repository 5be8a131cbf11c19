import { deadlineOf, wrongType } from '../common/checks'
import { nothing } from '../common/deadline'
import type {
  AddressLike,
  ConnectOptions,
  Deadline,
  FabricInfo,
  ListenOptions,
  ManagerOptions,
  ManagerStats,
} from '../common/types'
import { allocateRegion, type Region, registerRegion } from '../memory/region'
import { native } from '../runtime/native'
import type { Connection } from './connection'
import { Listener } from './listener'
import { ManagerState } from './manager-state'
import { managerSettings } from './settings'

/** Owns devices, shared pools and a background thread, all started on first use. No object of it crosses threads. */
export class ConnectionManager implements AsyncDisposable {
  readonly #state: ManagerState

  constructor(options?: ManagerOptions) {
    const settings = managerSettings(options)
    native.checkManagerSettings(settings)
    this.#state = new ManagerState(settings)
  }

  /** @internal */
  static stateOf(manager: unknown = defaultManager()): ManagerState {
    if (manager instanceof ConnectionManager) return manager.#state
    throw wrongType('manager', 'a ConnectionManager', manager)
  }

  /** Several addresses are the rails of one listener. */
  listen(address: AddressLike | readonly AddressLike[], options?: ListenOptions): Promise<Listener> {
    return Listener.open(this.#state, address, options)
  }

  /** Always a new connection. Several addresses are its rails: traffic is spread over them, and it lives while any does. */
  connect(address: AddressLike | readonly AddressLike[], options?: ConnectOptions): Promise<Connection> {
    return this.#state.connect(address, options)
  }

  /** Zeroed, page-aligned memory that every connection of this manager can use without copying. */
  allocate(byteLength: number): Region {
    this.#state.checkOpen()
    return allocateRegion(byteLength)
  }

  /** The same for the caller's own memory, which workers can fill. It must not be growable. */
  register(memory: SharedArrayBuffer): Region {
    this.#state.checkOpen()
    return registerRegion(memory)
  }

  /** Its open connections, dialled and accepted. */
  get connections(): ReadonlySet<Connection> {
    return this.#state.connections
  }

  /** Its counters. */
  stats(): ManagerStats {
    return this.#state.stats()
  }

  /** Closes every listener and connection gracefully. Regions stay readable. */
  async close(options?: Deadline): Promise<void> {
    return this.#state.close(deadlineOf(options))
  }

  /** `close()`, without throwing. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.close().catch(nothing)
  }
}

let shared: ConnectionManager | undefined

function defaultManager(): ConnectionManager {
  shared ??= new ConnectionManager()
  return shared
}

/**
 * Listens, on a default manager that is made for this thread on first use.
 *
 * @example
 * for await (const peer of await listen('0.0.0.0:9000')) peer.on('message', (data) => console.log(data.length))
 */
export function listen(address: AddressLike | readonly AddressLike[], options?: ListenOptions): Promise<Listener> {
  return defaultManager().listen(address, options)
}

/**
 * Connects, on the default manager.
 *
 * @example
 * const connection = await connect('127.0.0.1:9000', { retry: true })
 * await connection.send('hello')
 * await connection.close()
 */
export function connect(address: AddressLike | readonly AddressLike[], options?: ConnectOptions): Promise<Connection> {
  return defaultManager().connect(address, options)
}

/** Zeroed, page-aligned memory that connections can use without copying. */
export function allocate(byteLength: number): Region {
  return defaultManager().allocate(byteLength)
}

/** The libfabric in use and what it offers on this host. Throws ERR_NO_LIBFABRIC if there is none. */
export function fabricInfo(): FabricInfo {
  return native.fabricInfo()
}
