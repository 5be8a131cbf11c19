// What a client and a subscriber share: connections to their peers, kept up from the first until they close.
import type { AddressParts } from '../binding'
import type { Multiplexer } from '../channels/multiplexer'
import { deadlineAmong } from '../common/checks'
import { watchDeadline } from '../common/deadline'
import { endingAt, managerClosed } from '../common/errors'
import { deferred } from '../common/promises'
import { watchSignal } from '../common/signals'
import { nextIteration } from '../common/timers'
import type { Address } from '../common/types'
import { KeepAlive } from '../runtime/keep-alive'
import { Pacer } from '../runtime/pacer'
import { ConnectionLink } from './connection-link'
import type { PatternOptions } from './options'
import { Redialler } from './redialler'

const DEFAULT_CONNECT_MS = 10_000

/** A session tells this what becomes of its connection. */
export interface PeerObserver {
  handleReady(): void
  /** The connection is of no further use, so its peer is dialled again. */
  handleRetired(error: Error | undefined): void
}

export interface DiallerOwner {
  startSession(link: ConnectionLink, observer: PeerObserver): Multiplexer
  announce(event: 'connect' | 'disconnect', peer: Address): void
}

export class PatternDialler {
  /** Why the last dial failed, or the last connection. */
  lastError: Error | undefined
  readonly #options: PatternOptions
  readonly #owner: DiallerOwner
  readonly #rediallers: Redialler[]
  /** Those whose first dial has not failed. */
  readonly #hopeful: Set<Redialler>
  readonly #multiplexers = new Set<Multiplexer>()
  readonly #keepAlive: KeepAlive
  readonly #connected = deferred<Address>()
  #phase: 'connecting' | 'handing out' | 'running' | 'stopped' = 'connecting'
  #wantsRef = true
  #isBusy = false
  readonly #closed = deferred<void>()

  constructor(peers: (string | AddressParts)[][], options: PatternOptions, owner: DiallerOwner) {
    this.#options = options
    this.#owner = owner
    const { driver } = options.manager
    const pacer = new Pacer(driver)
    this.#keepAlive = new KeepAlive(driver)
    this.#rediallers = peers.map((addresses) => {
      const redialler: Redialler = new Redialler(addresses, options, {
        handleConnection: (connection, state) =>
          this.#handleLink(redialler, new ConnectionLink(driver, pacer, connection, state)),
        handleDialError: (error) => this.#handleFailure(redialler, error),
      })
      return redialler
    })
    this.#hopeful = new Set(this.#rediallers)
  }

  /** Resolves with the first peer that is ready, and rejects once the first dial of each has failed. */
  async connect(): Promise<Address> {
    const { signal } = deadlineAmong(this.#options.options)
    signal?.throwIfAborted()
    const owner = { close: async () => this.#connected.reject(managerClosed()) }
    const stopListening = signal && watchSignal(signal, () => this.#connected.reject(signal.reason))
    this.#options.manager.owners.add(owner)
    this.#updateKeepAlive()
    for (const redialler of this.#rediallers) void redialler.dial()
    try {
      return await this.#connected.promise
    } catch (error) {
      void this.stop()
      this.destroy(new Error('the dial was given up'))
      // From here its stack is the caller's.
      if (error instanceof Error && error !== signal?.reason) Error.captureStackTrace(error)
      throw error
    } finally {
      stopListening?.()
      this.#options.manager.owners.delete(owner)
    }
  }

  #handleLink(redialler: Redialler, link: ConnectionLink): void {
    const { remoteAddress } = link
    let isReady = false
    const multiplexer = this.#owner.startSession(link, {
      handleReady: () => {
        isReady = true
        stopWatching()
        redialler.resetBackoff()
        this.#handleReady(remoteAddress)
      },
      handleRetired: (error) => {
        stopWatching()
        redialler.redial()
        this.#handleFailure(redialler, error ?? endingAt(remoteAddress, 'the peer is closing'))
        if (isReady) this.#announce('disconnect', remoteAddress)
      },
    })
    // The peer's library answers a dial even while its JavaScript is stuck.
    const { timeoutMs } = deadlineAmong(this.#options.options)
    const giveUp = (late: unknown) => multiplexer.destroy(late as Error)
    const stopWatching = watchDeadline({ timeoutMs }, remoteAddress, 'connect', giveUp, DEFAULT_CONNECT_MS)
    this.#multiplexers.add(multiplexer)
    link.start(multiplexer)
    link.connection.on('close', () => {
      this.#multiplexers.delete(multiplexer)
      this.#resolveIfClosed()
    })
  }

  #handleReady(peer: Address): void {
    if (this.#phase !== 'connecting') {
      this.#announce('connect', peer)
      return
    }
    this.#phase = 'handing out'
    this.#connected.resolve(peer)
    nextIteration(() => {
      if (this.#phase === 'handing out') this.#phase = 'running'
    })
  }

  /** Nobody can be listening until `connect` has resolved. */
  #announce(event: 'connect' | 'disconnect', peer: Address): void {
    if (this.#phase === 'handing out') nextIteration(() => this.#announce(event, peer))
    else if (this.#phase === 'running') this.#owner.announce(event, peer)
  }

  #handleFailure(redialler: Redialler, error: Error): void {
    this.lastError = error
    this.#hopeful.delete(redialler)
    const isMistake = error instanceof TypeError || error instanceof RangeError
    if (this.#hopeful.size === 0 || isMistake) this.#connected.reject(error)
  }

  setRef(wantsRef: boolean): void {
    this.#wantsRef = wantsRef
    this.#updateKeepAlive()
  }

  /** What is awaited keeps the process alive, even after `unref`. */
  setBusy(isBusy: boolean): void {
    this.#isBusy = isBusy
    this.#updateKeepAlive()
  }

  #updateKeepAlive(): void {
    this.#keepAlive.set(this.#phase === 'stopped' ? this.#multiplexers.size > 0 : this.#wantsRef || this.#isBusy)
  }

  /** Dials no more. Resolves when every connection has closed, which is the caller's to bring about. */
  stop(): Promise<void> {
    this.#phase = 'stopped'
    for (const redialler of this.#rediallers) redialler.stop()
    this.#resolveIfClosed()
    return this.#closed.promise
  }

  #resolveIfClosed(): void {
    this.#updateKeepAlive()
    if (this.#phase === 'stopped' && this.#multiplexers.size === 0) this.#closed.resolve()
  }

  /** Closes each connection after what waits to be sent on it. */
  finish(): void {
    for (const { outbox } of this.#multiplexers) outbox.finish()
  }

  destroy(reason: Error): void {
    for (const multiplexer of this.#multiplexers) multiplexer.destroy(reason)
  }
}
