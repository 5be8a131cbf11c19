// What a client and a subscriber share: connections to their peers, kept up from the first until they close.
import type { Connection } from '../api/connection'
import type { ConnectionState } from '../api/connection-state'
import { dialSettings, renewedParts } from '../api/settings'
import type { Multiplexer } from '../channels/multiplexer'
import { addressesOf, deadlineAmong, refuseMisplaced, wrongType } from '../common/checks'
import { watchDeadline } from '../common/deadline'
import { endingAt, managerClosed, rangeError } from '../common/errors'
import { type Deferred, deferred } from '../common/promises'
import { watchSignal } from '../common/signals'
import { after, nextIteration } from '../common/timers'
import type { Address } from '../common/types'
import { KeepAlive } from '../runtime/keep-alive'
import { native } from '../runtime/native'
import { Pacer } from '../runtime/pacer'
import { ConnectionLink } from './connection-link'
import type { CheckedRails, PatternOptions } from './options'
import { type Attempter, type Peer, type PeerConnection, PeerSet } from './peer-set'

const DEFAULT_CONNECT_MS = 10_000
const MOST_ENTRIES = 2 ** 16
/** How long the peers of a new list get to answer, before `newPeersTried` goes on without them. */
export const FIRST_DIALS_MS = 250
/** Failures that last until a person acts: another version, another secret, `admit`, or addresses of several peers. */
const REFUSALS = ['ERR_PROTOCOL', 'ERR_AUTH', 'ERR_REJECTED', 'ERR_INVALID_ARG_VALUE']

/** A session tells this what becomes of its connection. */
export interface PeerObserver {
  handleReady(): void
  /** The connection is of no further use, so its peer is dialled again. */
  handleRetired(error: Error | undefined): void
}

export interface DiallerOwner {
  /** What the user's option calls the list. */
  readonly listName: 'servers' | 'publishers'
  startSession(link: ConnectionLink, peer: Peer, observer: PeerObserver): PeerConnection & { multiplexer: Multiplexer }
  announce(event: 'connect' | 'disconnect', peer: Address): void
  /** Returns whether anything listens for it. */
  announceDialError(error: Error): boolean
  handlePeersChanged?(): void
}

export class PatternDialler {
  readonly peers: PeerSet
  /** Why the last dial failed, or the last connection. */
  lastError: Error | undefined
  readonly #options: PatternOptions
  readonly #owner: DiallerOwner
  readonly #firstList: CheckedRails[]
  readonly #pacer: Pacer
  readonly #multiplexers = new Set<Multiplexer>()
  readonly #keepAlive: KeepAlive
  readonly #connected = deferred<Address>()
  #newPeersTried: Deferred<void> | undefined
  #phase: 'connecting' | 'handing out' | 'running' | 'stopped' = 'connecting'
  #wantsRef = true
  #isBusy = false
  readonly #closed = deferred<void>()

  /** `to` is one peer, or an object with a list of peers. */
  constructor(to: unknown, options: PatternOptions, owner: DiallerOwner) {
    const isObject = typeof to === 'object' && to !== null && !Array.isArray(to)
    const isList = isObject && owner.listName in to
    if (isList) refuseMisplaced(to, options.options)
    else if (isObject && !('host' in to))
      throw wrongType('address', `'host:port', { host, port } or { ${owner.listName} }`, to)
    this.#options = options
    this.#owner = owner
    this.#firstList = this.#checkList(isList ? (to as Record<string, unknown>)[owner.listName] : [to])
    if (this.#firstList.length === 0) throw rangeError(`${owner.listName} must name at least one`)
    this.#pacer = new Pacer(options.manager.driver)
    this.#keepAlive = new KeepAlive(options.manager.driver)
    this.peers = new PeerSet(options, {
      startConnection: (peer, connection, state) => this.#startConnection(peer, connection, state),
      handleFailure: (attempter, error) => this.#handleFailure(attempter, error),
      handleChange: () => this.#handleChange(),
    })
    this.peers.expandsNames = isList
  }

  #checkList(list: unknown): CheckedRails[] {
    const { listName } = this.#owner
    if (!Array.isArray(list)) throw wrongType(listName, 'an array', list)
    if (list.length > MOST_ENTRIES) throw rangeError(`${listName} may name ${MOST_ENTRIES}, not ${list.length}`)
    return Array.from(list, (rails) => addressesOf(rails, this.#options.options))
  }

  /** Resolves with the first peer that is ready, and rejects once the first dial of each has failed. */
  async connect(): Promise<Address> {
    const { signal } = deadlineAmong(this.#options.options)
    signal?.throwIfAborted()
    const owner = { close: async () => this.#connected.reject(managerClosed()) }
    const stopListening = signal && watchSignal(signal, () => this.#connected.reject(signal.reason))
    this.#options.manager.owners.add(owner)
    this.#updateKeepAlive()
    try {
      this.peers.set(this.#firstList, dialSettings(this.#options.options))
      this.#timeNewPeers()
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

  setPeers(list: unknown): void {
    const checked = this.#checkList(list)
    if (this.#phase === 'stopped') return
    this.peers.expandsNames = true
    this.peers.set(checked, { localHost: dialSettings(this.#options.options).localHost })
    this.#timeNewPeers()
  }

  /** While the peers of the last list are being dialled for the first time: a promise of that, or of a moment's end. */
  get newPeersTried(): Promise<void> | undefined {
    return this.#newPeersTried?.promise
  }

  #timeNewPeers(): void {
    if (this.#newPeersTried || !this.peers.expandsNames || this.peers.untried.size === 0) return
    const tried = deferred<void>()
    const cancelTimer = after(FIRST_DIALS_MS, () => this.#stopTimingNewPeers(), false)
    this.#newPeersTried = tried
    void tried.promise.then(cancelTimer)
  }

  #stopTimingNewPeers(): void {
    this.#newPeersTried?.resolve()
    this.#newPeersTried = undefined
  }

  setSecureContext(tls: unknown): void {
    const options = this.#options
    const parts = renewedParts(options.settings.tls, tls)
    native.checkRenewal(options.settings, parts)
    options.settings = { ...options.settings, tls: parts }
  }

  #startConnection(peer: Peer, connection: Connection, state: ConnectionState): PeerConnection {
    const link = new ConnectionLink(this.#options.manager.driver, this.#pacer, connection, state)
    const { remoteAddress } = link
    let isReady = false
    const session = this.#owner.startSession(link, peer, {
      handleReady: () => {
        isReady = true
        stopWatching()
        this.#handleReady(peer)
      },
      handleRetired: (error) => {
        stopWatching()
        this.lastError = error ?? endingAt(remoteAddress, 'the peer is closing')
        this.peers.handleRetired(peer, this.lastError, isReady)
        if (isReady) this.#announce(() => this.#owner.announce('disconnect', remoteAddress))
      },
    })
    const { multiplexer } = session
    // The peer's library answers a dial even while its JavaScript is stuck.
    const { timeoutMs } = deadlineAmong(this.#options.options)
    const giveUp = (late: unknown) => multiplexer.destroy(late as Error)
    const stopWatching = watchDeadline({ timeoutMs }, remoteAddress, 'connect', giveUp, DEFAULT_CONNECT_MS)
    this.#multiplexers.add(multiplexer)
    link.start(multiplexer)
    connection.on('close', () => {
      this.#multiplexers.delete(multiplexer)
      this.#resolveIfClosed()
    })
    return session
  }

  #handleReady(peer: Peer): void {
    const { address } = peer
    if (this.#phase === 'connecting') {
      this.#phase = 'handing out'
      this.#connected.resolve(address)
      nextIteration(() => {
        if (this.#phase === 'handing out') this.#phase = 'running'
      })
    } else {
      this.#announce(() => this.#owner.announce('connect', address))
    }
    this.peers.handleReady(peer)
  }

  /** Nobody can be listening until `connect` has resolved. A listener may change the peers, so none runs inside such a change. */
  #announce(emit: () => void): void {
    if (this.#phase === 'handing out') nextIteration(() => this.#announce(emit))
    else if (this.#phase === 'running') queueMicrotask(emit)
  }

  #handleFailure(attempter: Attempter, error: NodeJS.ErrnoException): void {
    this.lastError = error
    const isMistake = error instanceof TypeError || error instanceof RangeError
    if (this.peers.untried.size === 0 || isMistake) this.#connected.reject(error)
    this.#announce(() => {
      const { code = '', message } = error
      if (message === attempter.reported) return
      attempter.reported = message
      // Nobody awaits a redial, so its error would otherwise go unseen.
      if (!this.#owner.announceDialError(error) && REFUSALS.includes(code))
        process.emitWarning(`redialling in vain: ${message}`, { type: 'WeftWarning', code })
    })
  }

  #handleChange(): void {
    if (this.peers.untried.size === 0) this.#stopTimingNewPeers()
    this.#owner.handlePeersChanged?.()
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
    this.peers.stop()
    this.#stopTimingNewPeers()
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
